"""The policy losses, one file for each method."""
