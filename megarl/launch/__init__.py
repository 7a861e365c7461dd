"""Checking a run before it starts, then starting Ray and the trainer's ranks."""
