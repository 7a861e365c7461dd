"""Saving and loading checkpoints, deleting old ones, and exporting Hugging Face folders."""
