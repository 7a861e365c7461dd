"""Scoring responses."""
