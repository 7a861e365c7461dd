"""Attention over a prefix tree."""
