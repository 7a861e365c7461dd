"""The settings that a plug-in declares: their defaults, and the check of `algorithm.kwargs` against them."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from megarl.config.schema import AlgorithmConfig
from megarl.core.errors import UserError, nearest

_ATTRIBUTE = "_megarl_settings"
_KINDS = {
    bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a mapping",
}  # fmt: skip


def declare_settings[T](**defaults: Any) -> Callable[[T], T]:
    """Decorate an objective, an advantage function or an environment with the `algorithm.kwargs` that it reads.

    Each keyword is a setting with its default. A class keeps the settings of its base class.
    """

    def decorate(plugin: T) -> T:
        setattr(plugin, _ATTRIBUTE, getattr(plugin, _ATTRIBUTE, {}) | defaults)
        return plugin

    return decorate


def with_declared_defaults(config: AlgorithmConfig, plugin: object) -> AlgorithmConfig:
    """Return the section as a plug-in sees it, with its defaults for the settings that are not given."""
    defaults = getattr(plugin, _ATTRIBUTE, None)
    return replace(config, kwargs=copy.deepcopy(defaults) | config.kwargs) if defaults else config


def check_declared_settings(given: dict[str, Any], plugins: Iterable[object]) -> None:
    """Raise UserError for a key that no plug-in declares or a value of the wrong kind, unless none declares any."""
    declarations = [getattr(plugin, _ATTRIBUTE) for plugin in plugins if hasattr(plugin, _ATTRIBUTE)]
    names = [name for declared in declarations for name in declared]
    for name, value in given.items() if declarations else ():
        if name not in names:
            hint = f"Did you mean {nearest(name, names)}? If not, add" if names else "Remove it, or add"
            raise UserError(
                f"algorithm.kwargs.{name} is not a setting that a plug-in declares. {hint} it to "
                "`megarl.declare_settings` on the plug-in that reads it."
            )
        for kind in (type(declared[name]) for declared in declarations if name in declared):
            if kind in _KINDS and type(value) is not kind and (kind, type(value)) != (float, int):
                raise UserError(f"algorithm.kwargs.{name} must be {_KINDS[kind]}, like its default, not {value!r}.")
