"""The sections of a config, grouped by topic. Other folders import them from `megarl.config.schema`.

docs/configuration.md is generated from the sections' docstrings and the settings' help texts. A help text is read
alone, so it is made of whole sentences, gives its unit, and says what `null` and `auto` mean.
"""
