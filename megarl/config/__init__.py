"""The strict configuration. Imports no torch."""
