"""Records, errors, seeds and the few helpers that every other folder shares. Nothing here imports torch."""
