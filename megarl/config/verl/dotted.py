"""Converts between nested mappings and dotted keys."""

from collections.abc import Iterator
from typing import Any


def flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each value inside nested mappings, with its dotted key."""
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from flatten(f"{key}.{name}" if key else str(name), inner)
    else:
        yield key, value


def insert(mapping: dict[str, Any], key: str, value: Any) -> None:
    """Put a value into nested mappings at its dotted key, replacing whatever is in the way."""
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(mapping.get(section), dict):
            mapping[section] = {}
        mapping = mapping[section]
    mapping[name] = value
