"""Parses the values of overrides as Hydra does, and resolves their `${...}` references.

Hydra itself needs another antlr4 than megarl's rewards do. OmegaConf reads a resolver's argument with the grammar that
Hydra has for a value, so each value is passed through a resolver that returns it.
"""

import re
from contextlib import suppress
from typing import Any

import yaml
from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException

from megarl.config.verl.command_line import CommandLine
from megarl.config.verl.dotted import flatten, insert
from megarl.config.verl.keys import KEYS, current_name

_SHELL_VARIABLE = re.compile(r"\$\{?[A-Z][A-Z_0-9]+\b|\$[A-Za-z_]\w*|\$\(.*\)")


def _single_value(*values: Any) -> Any:
    if len(values) != 1:
        raise ValueError("a comma makes a sweep in Hydra; write a list as [a,b]")
    return OmegaConf.to_container(values[0]) if isinstance(values[0], Container) else values[0]


OmegaConf.register_resolver("megarl.hydra_value", _single_value, replace=True)


def resolve(command: CommandLine, problems: list[str]) -> dict[str, Any]:
    """Return the last value of each key. A value that cannot be read is left out, and adds to `problems`."""
    expressions = dict(command.from_file)
    for key, text in command.overrides:
        if text is None:
            expressions = {name: value for name, value in expressions.items() if not f"{name}.".startswith(f"{key}.")}
        else:
            expressions.pop(key, None)  # A repeated key moves to the end, so that it wins over its other names.
            expressions[key] = _expression(text)
    tree = _tree_for_references(expressions)
    values: dict[str, Any] = {}
    for key, expression in expressions.items():
        try:
            tree.value = expression
            value = OmegaConf.to_container(tree.value, resolve=True) if OmegaConf.is_config(tree.value) else tree.value
        except OmegaConfBaseException as error:
            hint = " If that is a shell variable, let the shell expand it." * isinstance(error, InterpolationKeyError)
            cause = str(error).splitlines()[0].rpartition("interpolation: ")[2]
            problems.append(f"{key}: its value cannot be read: {cause}.{hint}")
            continue
        if "reward_kwargs" not in key and (variable := _SHELL_VARIABLE.search(str(value))):
            problems.append(f"{key}: the shell did not expand {variable[0]}. Take it out of single quotes.")
        else:
            values |= flatten(key, value)
    return values


def _expression(text: str) -> Any:
    """Return what OmegaConf evaluates to the value that Hydra reads from `text`."""
    expression = f"${{megarl.hydra_value:{text}}}"
    if text and text.count("{") == text.count("}") and _is_well_formed(expression):
        return expression
    # The grammar has no unquoted `~` and no letters beyond ASCII, which paths often hold.
    if text.startswith(("[", "{")):
        with suppress(yaml.YAMLError):
            return yaml.safe_load(text)
    return expression if text.startswith(("[", "{", "'", '"')) else text


def _tree_for_references(expressions: dict[str, Any]) -> DictConfig:
    """Return the config that references look into: verl's defaults, and the script's values over them."""
    tree: dict[str, Any] = {}
    for key, entry in KEYS.items():
        insert(tree, key, entry.default if entry.kind is not dict else {})
    for key, expression in expressions.items():
        # A mapping merges into its section, and must not replace it. `resolve` reports a wrong value, with its key.
        if not str(expression).startswith("${megarl.hydra_value:{") and _is_well_formed(expression):
            insert(tree, key, expression)
            insert(tree, current_name(key), expression)
    return OmegaConf.create(tree)


def _is_well_formed(expression: Any) -> bool:
    try:
        OmegaConf.create({"value": expression})
    except OmegaConfBaseException:
        return False
    return True
