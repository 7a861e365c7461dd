"""The SGLang engine and its server process."""
