"""Reads data files of every supported format into records."""
