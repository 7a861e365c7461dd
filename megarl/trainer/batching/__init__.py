"""Packing rows into prefix trees and micro-batches."""
