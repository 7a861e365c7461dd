"""The records, errors, seeds and helpers that every other package shares. Nothing here imports torch."""
