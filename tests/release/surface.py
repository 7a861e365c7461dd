"""Describes the public surface of whichever megarl is importable, as plain data.

`make_fixtures.py` runs this file with a release's code and stores the JSON that it prints. The tests call
`describe_api` and `describe_commands` on the present code, and compare.
"""

import dataclasses
import functools
import inspect
import json
import re
import tempfile
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin, get_type_hints

import typer.main

import megarl
from megarl.cli.main import app

ROOT = Path(megarl.__file__).parents[1]
REQUIRED = {"model.path": "model", "data.train": "train.jsonl"}
# Some values are valid only beside these.
ENABLING = REQUIRED | {
    "data.eval": "test.jsonl",
    "fp8.recipe": "tensorwise",
    "fp8.rollout": True,
    "optim.lr": 4.0,
    "optim.schedule": "linear",
    "reward.judge_url": "https://example.invalid/v1",
    "reward.path": "reward.py",
    "run.steps": 9,
    "algorithm.advantage": "gae",
}
# Values for the keys whose type does not say what is valid.
FREE_FORM_VALUES = {
    "algorithm.objective": ["clipped", "acpo", "cispo", "ar_lopti", "entropy_top", "entropy_bottom", "file.py:Name"],
    "algorithm.advantage": ["group", "gae", "package.module:name"],
    "rollout.environment": ["single_turn", "rise", "agent", "file.py:Name"],
    "agent.tools": [["search", "visit", "file.py:name"]],
    "agent.examples": [[{"role": "user", "content": "Hello"}]],
    "data.template": ["Q: {prompt}"],
    "rise.template": ["{question} {solution}"],
    "rise.ratings": [[[1.0, 1.0], [0.0, -1.0]]],
}


def load_settings(settings, recipe=None):
    """Load a recipe, or else an empty file, with `settings` as command-line overrides."""
    overrides = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        (empty := Path(folder, "empty.yaml")).touch()
        return megarl.load_config(recipe or empty, overrides)


def flatten(config):
    """Return a config's values by dotted key, with the checkout's folder written as ROOT."""
    tree = json.loads(json.dumps(dataclasses.asdict(config)).replace(f"{ROOT}/", "ROOT/"))
    return {f"{section}.{name}": value for section, values in tree.items() for name, value in values.items()}


def describe_config():
    """Return each key's default and allowed values, and what each method and recipe changes in the defaults."""
    config = load_settings(REQUIRED)
    defaults, allowed = flatten(config), {}
    for key in defaults:
        section, name = key.split(".")
        field = next(field for field in dataclasses.fields(getattr(config, section)) if field.name == name)
        values = _sample_values(key, field.type, field.metadata["bounds"])
        allowed[key] = [*values, *FREE_FORM_VALUES.get(key, [])]

    def changes(config):
        return {key: value for key, value in flatten(config).items() if value != defaults[key]}

    methods = allowed["algorithm.name"]
    return {
        "defaults": defaults,
        "accepted": _pack_into_configs(allowed),
        "methods": {name: changes(load_settings(REQUIRED | {"algorithm.name": name})) for name in methods},
        "recipes": {path.stem: changes(load_recipe(path.stem)) for path in sorted(ROOT.glob("conf/*.yaml"))},
        "verl_aliases": dict(re.findall(r"(?m)^\| `(\S+)` \| `(\S+)` \| Works", (ROOT / "docs/verl.md").read_text())),
    }


def load_recipe(name):
    """Load a shipped recipe. A recipe with a judge does not load without the judge's URL."""
    return load_settings({"reward.judge_url": ENABLING["reward.judge_url"]}, name)


def _sample_values(key, kind, bounds):
    """Return every choice of a type, a value of each of its other alternatives, and the ends of its range."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return [value for option in arguments for value in _sample_values(key, option, bounds)]
    if origin is Literal:
        return list(arguments)
    if kind is NoneType:
        return [None]
    if kind is bool:
        return [True, False]
    if kind in (int, float):
        low = bounds.get("at_least", bounds["above"] + 0.5 if "above" in bounds else -1)
        high = bounds.get("at_most", bounds["below"] - 0.25 if "below" in bounds else low + 2)
        return [kind(low), kind(high)]
    if key in FREE_FORM_VALUES:
        return []
    if origin is list:
        return [_sample_values(key, arguments[0], bounds)]
    if origin is dict:
        return [{"name": 1}]
    return ["https://example.invalid/v1" if key.endswith("_url") else "text"]


def _pack_into_configs(allowed):
    """Return a few valid configs that together hold every allowed value. One load for each value would be slow."""

    def extend(settings, additions):
        """Add as many as still load, by bisection."""
        try:
            load_settings(settings | dict(additions))
        except megarl.UserError:
            half = len(additions) // 2
            return extend(extend(settings, additions[:half]), additions[half:]) if half else settings
        return settings | dict(additions)

    configs, pending = [], {key: list(values) for key, values in allowed.items()}
    for base in (ENABLING, REQUIRED):
        while True:
            # Rotating keeps a value that this base refuses from blocking the key's other values.
            pending = {key: values[1:] + values[:1] for key, values in pending.items() if values}
            settings = extend(base, [(key, values[0]) for key, values in pending.items()])
            covered = [key for key, values in pending.items() if key in settings and settings[key] in values]
            if not covered:
                break
            for key in covered:
                pending[key].remove(settings[key])
            configs.append(settings)
    for key, values in pending.items():
        for value in values:
            configs.append(_with_companions(key, value))
    return configs


def _with_companions(key, value):
    """Return a valid config for a value that fitted beside neither set of common settings."""
    companions = {"data.train": {"rollout.replay": "rollouts"}, "algorithm.acpo_min": {"algorithm.acpo_max": 9.0}}
    settings = REQUIRED | companions.get(key, {}) | {key: value}
    load_settings(settings)
    return settings


def describe_commands(command=None, name="megarl"):
    """Return the positional arguments and the options of every command, by the command's full name."""
    command = command or typer.main.get_command(app)

    def describe(parameter):
        default = parameter.default if isinstance(parameter.default, str | int | float) else None
        choices = [str(choice) for choice in parameter.type_descriptor.choices or []]
        takes_many = bool(parameter.multiple or parameter.nargs == -1)
        return {"required": parameter.required, "default": default, "choices": choices, "takes_many": takes_many}

    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    commands = {
        name: {
            "arguments": [describe(argument) for argument in arguments],
            "options": {flag: describe(o) | {"is_flag": bool(o.is_flag)} for o in options for flag in o.opts},
        }
    }
    for child_name, child in getattr(command, "commands", {}).items():
        commands |= describe_commands(child, f"{name} {child_name}")
    return commands


def describe_api():
    """Return the signature and members of each public name, and of the records that a plug-in reaches through them."""
    public = {name: getattr(megarl, name) for name in megarl.__all__}
    task_fields = get_type_hints(megarl.Task)
    reachable = {f"Task.{name}": task_fields[name] for name in ("problem", "sampling")}
    return {name: _describe_object(value, public) for name, value in (public | reachable).items()}


def _describe_object(value, public):
    if not inspect.isclass(value):
        return {"parameters": _parameters(value), "bases": [], "members": {}}
    classes = {name: base for name, base in public.items() if inspect.isclass(base)} | {"Exception": Exception}
    bases = [name for name, base in classes.items() if base in value.__mro__[1:]]
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    names = [name for name in dir(value) if not name.startswith("_") and not hasattr(Exception, name)]
    members = {name: _describe_member(inspect.getattr_static(value, name)) for name in names}
    has_constructor = "Exception" not in bases and not getattr(value, "_is_protocol", False)
    return {
        "parameters": _parameters(value) if has_constructor else [],
        "bases": bases,
        "members": members | {name: {"kind": "attribute"} for name in fields},
    }


def _describe_member(member):
    if inspect.isfunction(member):
        kind = "async method" if inspect.iscoroutinefunction(member) else "method"
        return {"kind": kind, "parameters": _parameters(member)}
    if isinstance(member, property | functools.cached_property):
        return {"kind": "attribute"}
    return {"kind": "attribute", "value": repr(member)}


def _parameters(function):
    """Return each parameter as it is written, without its annotation: `name` or `name=default`."""
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(parameters))[1:-1].split(", ") if parameters else []


def documented_metrics():
    """Return the names in the metric reference."""
    first_column = re.findall(r"(?m)^\|[^|]*", (ROOT / "docs/metrics.md").read_text())
    return re.findall(r"`([a-z]+/[\w/]+)`", "".join(first_column))


def describe_surface():
    scripts = [*ROOT.glob("tools/*.*"), *ROOT.glob("examples/**/*.*")]
    return {
        "api": describe_api(),
        "commands": describe_commands(),
        "config": describe_config(),
        "make_targets": re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text()),
        "metrics": documented_metrics(),
        "scripts": sorted(str(path.relative_to(ROOT)) for path in scripts if path.suffix != ".pyc"),
    }


if __name__ == "__main__":
    print(json.dumps(describe_surface(), indent=1))
