"""Checks and converts a config's values against the schema's types and bounds.

OmegaConf's structured configs neither convert inside unions nor say what would be valid. pydantic's lax mode takes
`true` for a number and keeps "null" and "2" as text wherever text is allowed; its strict mode refuses the text that
environment variables give. Either would change what existing configs mean.
"""

import math
import operator
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from megarl.config.mistakes import Mistakes, prefixing_errors
from megarl.config.schema import Config
from megarl.config.sections.reward import WHOLE_REWARD_KEYS
from megarl.config.tasks import task_prefix
from megarl.core.errors import UserError, nearest

SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Config) if section.name != "tasks"}
SETTINGS: dict[str, Field[Any]] = {
    f"{name}.{setting.name}": setting for name, section in SECTIONS.items() for setting in fields(section)
}
# What a task may set. The other keys of `rollout` concern the engines, or the log-probs that the trainer computes.
_TASK_SECTIONS = ("data", "reward", "agent", "tools", "rise", "curriculum")
_TASK_ROLLOUT = ("environment", "samples", "max_new_tokens", "stop", "stop_token_ids", "end_of_turn", "ignore_eos")
TASK_SETTINGS = [
    *(key for key in SETTINGS if key.split(".")[0] in _TASK_SECTIONS),
    *(f"rollout.{name}" for name in _TASK_ROLLOUT),
    "eval.samples",
    "eval.max_problems",
    "eval.temperature",
    "eval.top_p",
    "eval.top_k",
]

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
_NAMES = {int: "a whole number", float: "a number", bool: "true, false", str: "text", NoneType: "null"}


def unknown_key(key: str) -> UserError:
    """Return the error for a key that is no setting, with the nearest one that is."""
    if key in SECTIONS:
        example = next(name for name in SETTINGS if name.startswith(f"{key}."))
        return UserError(f"{key} is a section, not a value. Set a key inside it, such as {example}.")
    if key in SETTINGS:
        return UserError(f"In a file, {key} is written nested: `{key.replace('.', ': {')}: ...}}`.")
    same_leaf = [name for name in SETTINGS if name.split(".")[1] == key.split(".")[-1]]
    choices = same_leaf or (SETTINGS if "." in key else [*SECTIONS, "tasks", *SETTINGS])
    return UserError(f"Unknown key {key}. Did you mean {nearest(key, choices)}?")


def known_keys(tree: dict[Any, Any], mistakes: Mistakes, prefix: str = "") -> dict[str, Any]:
    """Return the part of one file or override that can be merged with the others, and note the rest as mistakes."""
    known: dict[str, Any] = {}
    for section, values in tree.items():
        if section == "tasks":
            known[section] = _known_tasks(values, mistakes, prefix)
            continue
        if not isinstance(values, dict) or (not values and section not in SECTIONS):
            mistakes.messages.append(f"{prefix}{unknown_key(str(section))}")
            continue
        for name, value in values.items():
            with mistakes.noting(), prefixing_errors(prefix):
                if (key := f"{section}.{name}") not in SETTINGS:
                    raise unknown_key(key)
                # OmegaConf cannot merge a list with a mapping, and would not say where they met.
                if isinstance(value, list if get_origin(SETTINGS[key].type) is dict else dict):
                    checked_value(key, value)
                known.setdefault(section, {})[name] = value
    return known


def build_config(tree: dict[str, Any], mistakes: Mistakes) -> Config:
    """Return the Config for a merged and resolved tree. A wrong value is noted as a mistake, and left out."""
    sections = _checked_sections({name: values for name, values in tree.items() if name != "tasks"}, mistakes)
    config = Config(**{name: SECTIONS[name](**values) for name, values in sections.items()})
    for name, task in (tree.get("tasks") or {}).items():
        if task is not None:
            own = {section: values for section, values in task.items() if section != "weight"}
            config.tasks[name] = {"weight": 1.0} | _checked_sections(own, mistakes, task_prefix(name))
            with mistakes.noting():
                config.tasks[name]["weight"] = _weight(name, task.get("weight", 1))
    return config


def _known_tasks(tasks: Any, mistakes: Mistakes, prefix: str) -> dict[str, Any] | None:
    """Do for `tasks` what `known_keys` does. A null removes one task, or all, that an earlier file has."""
    if tasks is None:
        return None
    if not isinstance(tasks, dict) or not all(isinstance(task, dict | None) for task in tasks.values()):
        mistakes.messages.append(
            f"{prefix}tasks must be a mapping, as in `tasks: {{NAME: {{data: {{train: FILE}}}}}}`."
        )
        return {}
    known: dict[str, Any] = dict.fromkeys(str(name) for name, task in tasks.items() if task is None)
    for name, task in tasks.items():
        if not re.fullmatch(r"[\w-]+", str(name)):
            mistakes.messages.append(f"{prefix}A task's name takes only letters, digits, _ and -, not {name!r}.")
        elif task is not None:
            known[str(name)] = _known_task(task, mistakes, prefix + task_prefix(str(name)))
    return known


def _known_task(task: dict[Any, Any], mistakes: Mistakes, prefix: str) -> dict[str, Any]:
    choices = ["weight", *dict.fromkeys(key.split(".")[0] for key in TASK_SETTINGS)]
    for name in task.keys() - {*choices, *SECTIONS}:
        mistakes.messages.append(f"{prefix}Unknown key {name}. A task takes {', '.join(choices)}.")
    sections = {name: values for name, values in task.items() if name in SECTIONS and values is not None}
    known = known_keys(sections, mistakes, prefix)
    for key in (f"{section}.{name}" for section, values in known.items() for name in values):
        if key not in TASK_SETTINGS:
            mistakes.messages.append(f"{prefix}{key} is the same for all tasks. Set it at the top level.")
    return known | ({"weight": task["weight"]} if "weight" in task else {})


def _checked_sections(tree: dict[str, Any], mistakes: Mistakes, prefix: str = "") -> dict[str, Any]:
    sections: dict[str, Any] = {name: {} for name in tree}
    for name, values in tree.items():
        for key, value in values.items():
            with mistakes.noting(), prefixing_errors(prefix):
                sections[name][key] = checked_value(f"{name}.{key}", value)
    return sections


def _weight(task: str, value: Any) -> float:
    with suppress(ValueError):
        if (weight := float(_convert(value, float))) >= 0:
            return weight
    raise UserError(f"tasks.{task}.weight must be a number that is at least 0, not {value!r}.")


def alternatives(kind: Any) -> tuple[Any, ...]:
    """Return the members of a union type, or the type alone."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def describe(kind: Any) -> str:
    """Return what a setting of this type accepts, in words."""

    def words(option: Any) -> Iterator[str]:
        if get_origin(option) is Literal:
            yield from get_args(option)
        elif get_origin(option) is list and get_origin(item := get_args(option)[0]) is Literal:
            yield f"a list of {describe(item)}"
        elif get_origin(option) in (list, dict):
            yield "a list" if get_origin(option) is list else "a mapping"
        else:
            yield from _NAMES[option].split(", ")

    *others, last = [word for option in alternatives(kind) for word in words(option)]
    return f"{', '.join(others)} or {last}" if others else last


def checked_value(key: str, value: Any) -> Any:
    """Return the value as the first of the setting's types that accepts it, or raise a UserError."""
    setting = SETTINGS[key]
    # An empty list is valid only where it is the default.
    if value == [] == setting.default_factory():  # type: ignore[operator]
        return []
    if key == "agent.command" and isinstance(value, list) and (odd := [w for w in value if not isinstance(w, str)]):
        raise UserError(f"agent.command: YAML reads one word as the value {odd[0]!r}. Put that word in quotes.")
    for option in alternatives(setting.type):
        try:
            converted = _convert(value, option)
        except ValueError:
            continue
        for number in converted if isinstance(converted, list) else [converted]:
            for name, bound in setting.metadata["bounds"].items():
                if isinstance(number, int | float) and not _BOUNDS[name](number, bound):
                    raise UserError(f"{key} must be {name.replace('_', ' ')} {bound}, not {number}.")
        return _checked_terms(converted) if key == "reward.terms" else converted
    is_choice = get_origin(setting.type) is Literal
    hint = f" Did you mean {nearest(value, get_args(setting.type))}?" if is_choice else ""
    if isinstance(value, dict) and str in alternatives(setting.type):
        hint = " Put text that starts with a brace in single quotes."
    raise UserError(f"{key} must be {describe(setting.type)}, not {value!r}.{hint}")


def _convert(value: Any, kind: Any) -> Any:
    """Convert `value` to `kind`, or raise ValueError. Text is parsed, because environment variables give text."""
    origin = get_origin(kind)
    if origin is Literal and value in get_args(kind):
        return value
    if origin is list and isinstance(value, list) and value:
        return [_convert(item, get_args(kind)[0]) for item in value]
    if origin is dict and isinstance(value, dict):
        return value
    if kind is NoneType and value in (None, "null"):
        return None
    if kind is bool and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if kind is str and type(value) in (str, int) and value != "null":
        return str(value)
    if kind in (int, float) and type(value) in (int, float, str) and math.isfinite(number := float(value)):
        if kind is float:
            return number
        if number.is_integer():
            return int(value) if str(value).isdigit() else int(number)
    raise ValueError(value)


def _checked_terms(terms: dict[Any, Any]) -> dict[str, dict[str, Any]]:
    """Return `reward.terms` with every value checked, and without the terms that are set to null."""
    checked: dict[str, dict[str, Any]] = {str(name): {} for name, term in terms.items() if term is not None}
    mistakes = Mistakes()
    for name, term in zip(map(str, terms), terms.values(), strict=True):
        if not re.fullmatch(r"[\w-]+", name):
            mistakes.messages.append(
                f"reward.terms: a term's name may have only letters, digits, _ and -, not {name!r}."
            )
        elif not isinstance(term, dict | None):
            example = "{path: reward.py, weight: 1}"
            mistakes.messages.append(f"reward.terms.{name} must be a mapping such as {example}, not {term!r}.")
        else:
            for key, value in (term or {}).items():
                with mistakes.noting():
                    checked[name][key] = _checked_in_term(f"reward.terms.{name}", key, value)
    mistakes.raise_any()
    return checked


def _checked_in_term(term: str, key: str, value: Any) -> Any:
    if key == "weight":
        try:
            return _convert(value, float)
        except ValueError:
            raise UserError(f"{term}.weight must be a number, not {value!r}.") from None
    if key in WHOLE_REWARD_KEYS:
        raise UserError(f"{term}.{key} applies to the whole reward, not to one term. Set reward.{key}.")
    if f"reward.{key}" not in SETTINGS:
        known = [setting.name for setting in fields(SECTIONS["reward"]) if setting.name not in WHOLE_REWARD_KEYS]
        raise UserError(f"Unknown key {term}.{key}. Did you mean {term}.{nearest(key, ['weight', *known])}?")
    try:
        return checked_value(f"reward.{key}", value)
    except UserError as error:
        raise UserError(term + str(error).removeprefix("reward")) from None
