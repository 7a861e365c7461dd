"""Scoring a model on held-out data, without a trainer."""
