"""Checks a run, then starts Ray and the ranks."""
