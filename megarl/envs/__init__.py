"""Environments turn a problem into scored episodes."""
