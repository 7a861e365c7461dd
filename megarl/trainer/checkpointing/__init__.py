"""Saving, keeping and restoring the trainer's state."""
