"""The version of megarl. Importing it from here does not import the public API."""

__version__ = "0.1.0"
