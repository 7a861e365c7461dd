"""The config: its schema, how it is loaded and checked, and how it is printed. This folder imports no torch."""
