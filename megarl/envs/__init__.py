"""Environments, which turn a problem into groups of scored episodes.

`environment.py` has the base class and `dialogue.py` its multi-turn subclass. `rise/` and `agent/` are built-in
environments. A new built-in one needs a subclass of `spec.EnvironmentSpec` and an entry in `registry.BUILT_IN`.
"""
