"""The embedded engine, which runs on transformers."""
