"""The inference engines and their common interface."""
