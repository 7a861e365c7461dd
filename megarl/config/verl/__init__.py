"""Translates the command line of verl's trainer into a megarl config. `translate.py` is the entry point."""
