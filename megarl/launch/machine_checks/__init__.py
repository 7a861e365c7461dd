"""Checks that a machine is set up for a run."""
