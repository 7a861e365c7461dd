"""The pool of processes that run reward functions."""
