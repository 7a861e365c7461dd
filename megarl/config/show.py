"""Prints and compares configs, always with their secrets redacted."""

import re
from dataclasses import asdict
from typing import Any

import yaml

from megarl.config.schema import Config
from megarl.core.redaction import HIDDEN, SECRET_NAME, redact_url

_REFERENCE_START = re.compile(r"(?P<backslashes>\\*)\$\{")


class _Dumper(yaml.SafeDumper):
    """Quotes text such as `1e-6`, which PyYAML would read as text, but OmegaConf reads as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), "-+.0123456789")


def public_tree(config: Config) -> dict[str, dict[str, Any]]:
    """Return the config as plain data, with secrets in URLs and in mappings such as `reward.kwargs` redacted."""
    return {
        section: {name: _redact_setting(name, value) for name, value in values.items()}
        for section, values in asdict(config).items()
    }


def to_yaml(config: Config) -> str:
    """Return the config as the text of a YAML file, without its secrets."""
    return tree_to_yaml(public_tree(config))


def tree_to_yaml(tree: dict[str, dict[str, Any]]) -> str:
    """Return the text of a YAML file that loads as these values."""
    return yaml.dump(_escape_references(tree), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def differences(before: dict[str, dict[str, Any]], config: Config) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each changed key. A key that `before` lacks was added since, and is left out."""
    now = public_tree(config)
    old_tasks, new_tasks = _task_values(before.get("tasks", {})), _task_values(now.pop("tasks"))
    changes = {
        f"{section}.{name}": (old, value)
        for section, values in now.items()
        for name, value in values.items()
        if (old := before.get(section, {}).get(name, value)) != value
    }
    for key in old_tasks | new_tasks:
        if old_tasks.get(key) != new_tasks.get(key):
            changes[key] = old_tasks.get(key), new_tasks.get(key)
    # Older runs saved these former defaults. `auto` trains the same, except that it gives `delayed` another format.
    former = {"train.head_chunk": 512} | ({} if config.fp8.recipe == "delayed" else {"fp8.format": "e4m3"})
    return {key: change for key, change in changes.items() if key not in former or change != (former[key], "auto")}


def _task_values(tasks: dict[str, Any]) -> dict[str, Any]:
    """Return what the tasks set, by dotted key."""
    values = {f"tasks.{name}.weight": task["weight"] for name, task in tasks.items()}
    for name, task in tasks.items():
        for section in task.keys() - {"weight"}:
            values |= {f"tasks.{name}.{section}.{key}": value for key, value in task[section].items()}
    return dict(sorted(values.items()))


def _escape_references(value: Any) -> Any:
    """Escape each `${`, so that OmegaConf reads it as text. Backslashes before it are doubled."""
    if isinstance(value, list):
        return [*map(_escape_references, value)]
    if isinstance(value, dict):
        return {name: _escape_references(item) for name, item in value.items()}
    if isinstance(value, str):
        return _REFERENCE_START.sub(lambda start: 2 * start["backslashes"] + "\\${", value)
    return value


def _redact_setting(name: object, value: Any) -> Any:
    """Redact a named value. The keys of `terms` are labels, so a term such as `secret_word` is not itself a secret."""
    if name == "terms" and isinstance(value, dict) and all(isinstance(term, dict) for term in value.values()):
        return {label: _redact(term) for label, term in value.items()}
    return _redact(value)


def _redact(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_redact, value)]
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        return redact_url(value)
    if not isinstance(value, dict):
        return value
    return {name: HIDDEN if SECRET_NAME.search(str(name)) else _redact_setting(name, v) for name, v in value.items()}
