"""The built-in `search` and `visit` tools, and their backends: web services or a local corpus."""
