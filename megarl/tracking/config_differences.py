"""Finding the keys in which compared runs' configs differ.

It reads config.yaml as plain YAML, since a run of another release has other keys than today's schema.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import yaml

from megarl.config.schema import Config


def flat_config(text: str) -> dict[str, str] | None:
    """Return each dotted key's value as JSON, which keeps whitespace visible, or None if the text is no config."""
    try:
        tree = yaml.safe_load(text)
        return dict(_leaves(tree, "")) if isinstance(tree, dict) else None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        return None


def config_differences(configs: list[dict[str, str]]) -> dict[str, list[str | None]]:
    """Return every config's value of each key that differs. It is None where a config lacks the key.

    A missing key counts as its default, or else as null, so the keys that a later release added are no difference until
    they are used. Keys stay together by their top-level section.
    """
    defaults = dict(_leaves(asdict(Config()), ""))
    keys = dict.fromkeys(key for config in configs for key in config)
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    return {
        key: [config.get(key) for config in configs]
        for key in sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))
        if len({config.get(key, defaults.get(key, "null")) for config in configs}) > 1
    }


def _leaves(tree: dict[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", json.dumps(value, ensure_ascii=False, default=str)
