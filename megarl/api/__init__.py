"""Training and evaluating from Python."""
