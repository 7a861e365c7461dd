"""HTTP clients for outside services."""
