"""Environments, which turn a problem into groups of scored episodes.

`environment.py` has the base class and `dialogue.py` its multi-turn subclass. `rise/` and `agent/` are built-in
environments. A new built-in one needs a subclass of `spec.EnvironmentSpec` and an entry in `registry.BUILT_IN`.
The config lists its name in `schema.PLUGIN_SETTINGS`, and holds any rules for its settings in `environment_rules.py`.
"""
