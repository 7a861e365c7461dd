"""Advantages and objectives as pure tensor functions."""
