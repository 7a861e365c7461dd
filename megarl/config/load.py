"""Loads a Config from YAML files and dotted overrides, and checks it."""

import io
import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import (
    GrammarParseError,
    InterpolationKeyError,
    OmegaConfBaseException,
    UnsupportedInterpolationType,
)

from megarl.config.aliases import translate
from megarl.config.escapes import check_escapes
from megarl.config.methods import METHODS
from megarl.config.mistakes import Mistakes, prefixing_errors
from megarl.config.recipes import SHIPPED, find_config
from megarl.config.row_sources import for_evaluation, row_source
from megarl.config.rules import broken_rules, check_reward_file, check_rules, check_urls
from megarl.config.schema import Config, RewardConfig
from megarl.config.tasks import has_held_out, task_configs, task_prefix
from megarl.config.values import SECTIONS, SETTINGS, alternatives, build_config, known_keys, unknown_key
from megarl.core.errors import UserError
from megarl.core.text_files import open_text

OmegaConf.register_resolver("megarl.shipped", lambda path: str(SHIPPED / path), replace=True)

# These environment variables win over the files, and overrides win over them.
_VARIABLES = {
    "JUDGE_URL": "reward.judge_url",
    "JUDGE_MODEL": "reward.judge_model",
    "SEARCH_PROVIDER": "tools.provider",
    "SUMMARY_URL": "tools.summary_url",
    "SUMMARY_MODEL": "tools.summary_model",
}


def load_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, or a recipe by its name, and the files that it extends, then apply `key=value` overrides.

    Raises UserError for an unknown key, a wrong value or settings that contradict each other.
    """
    config = load_any_config(Path(path), overrides, needs_data=True)
    config.loaded_method = config.algorithm.name
    return config


def check_training_data(config: Config) -> None:
    """Raise UserError if the config has nothing to train on."""
    if row_source(config).reads_data and not any(task.data.train for task in task_configs(config)):
        if config.tasks:
            raise UserError("Every task has a weight of 0, so there is nothing to train on. Raise one.")
        raise UserError("data.train is required: a data file. Or set rollout.replay to saved rollouts.")


def load_evaluation_config(path: Path, overrides: Sequence[str]) -> Config:
    """Load a config for `megarl eval`. A training config works too, and its training data is ignored."""
    config = for_evaluation(_merge(path, [*overrides, "data.train=null"], mistakes := Mistakes()))
    _raise_together(mistakes, broken_rules(config))
    _check_held_out(config)
    return config


def checked_for_evaluation(config: Config) -> Config:
    """Return the config that an evaluation runs with, or raise UserError."""
    check_rules(config := for_evaluation(config))
    _check_held_out(config)
    return config


def _check_held_out(config: Config) -> None:
    if not has_held_out(config):
        raise UserError("data.eval is required: the benchmarks to score.")


def load_any_config(path: Path | None, overrides: Sequence[str], needs_data: bool = False) -> Config:
    """Load and check a config, which by default need not name any data."""
    config = _merge(path, overrides, mistakes := Mistakes())
    rules = Mistakes(broken_rules(config))
    if needs_data and not has_held_out(config) and not config.tasks:  # Held-out data is enough for `megarl.evaluate`.
        with rules.noting():
            check_training_data(config)
    _raise_together(mistakes, rules.messages)
    return config


def load_reward_config(overrides: Sequence[str]) -> RewardConfig:
    """Return the `reward` section from overrides alone, for `megarl grade`."""
    if other := next((override for override in overrides if not override.startswith("reward.")), None):
        raise UserError(f"Only reward.* keys apply here, not {other}.")
    config = _merge(None, overrides, mistakes := Mistakes())
    mistakes.raise_any()
    check_urls(config)
    check_reward_file(config.reward)
    return config.reward


def _raise_together(mistakes: Mistakes, broken: list[str]) -> None:
    """Raise any mistakes along with the broken rules. A rule may break only because a mistaken key was left out."""

    def keys(text: str) -> set[str]:
        return {*re.findall(r"\b(?=(\w+\.\w+))", text)} & SETTINGS.keys()

    mistaken = keys(" ".join(mistakes.messages))
    mistakes.messages += (message for message in broken if not keys(message) & mistaken)
    mistakes.raise_any()


def _merge(path: Path | None, overrides: Sequence[str], mistakes: Mistakes) -> Config:
    """Return the merged config, and note its mistakes. One that stops the merge is raised, with those before it."""
    with mistakes.noting():
        config = build_config(_merged_tree(path, overrides, mistakes), mistakes)
        if path and not config.run.dir:
            config.run.dir = f"runs/{path.stem}"
        return config
    raise mistakes.error()


def _merged_tree(path: Path | None, overrides: Sequence[str], mistakes: Mistakes) -> dict[str, Any]:
    """Merge the defaults, the method's defaults, the files, the environment and the overrides. Later ones win."""
    overrides = [*(f"{key}={os.environ[name]}" for name, key in _VARIABLES.items() if os.environ.get(name)), *overrides]
    try:
        layers = _read_layers(find_config("The config file", path), (), mistakes) if path else []
        for override in overrides:
            with mistakes.noting():
                layers.append(known_keys(_parse_override(override), mistakes))
        method = METHODS.get(str(OmegaConf.merge(asdict(Config()), *layers).algorithm.name))
        merged = OmegaConf.merge(asdict(Config()), method.defaults if method else {}, *layers)
        tree = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except (GrammarParseError, InterpolationKeyError, UnsupportedInterpolationType) as error:
        raise UserError(
            f"{error.full_key or path}: {str(error).splitlines()[0]}. In a config, `${{` starts a reference to "
            "another key. For the text itself write `\\${`, or `\\\\${` inside double quotes."
        ) from error
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or path}: {str(error).splitlines()[0]}") from error
    except TypeError as error:
        raise UserError(
            "A key inside a mapping, such as reward.kwargs, is set to both a list and a mapping."
        ) from error
    return cast(dict[str, Any], tree)


def _read_layers(path: Path, extended_by: tuple[Path, ...], mistakes: Mistakes) -> list[dict[Any, Any]]:
    """Return the contents of the files that `path` extends, in order, and then its own."""
    if path.resolve() in extended_by:
        raise UserError(f"{path} extends itself, through {extended_by[-1]}. Remove one `extends`.")
    try:
        with open_text(path) as file:
            text = io.StringIO(file.read())
        text.name = str(path)  # The parser's messages name it.
        check_escapes(text.getvalue(), path)
        tree = OmegaConf.to_container(OmegaConf.load(text))
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error
    except (yaml.YAMLError, OSError, EOFError) as error:
        raise UserError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from error
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as `model:` and `data:`, not a list.")
    bases = tree.pop("extends", None) or []
    tree = {name: values for name, values in tree.items() if values is not None or name not in SECTIONS}
    tree = known_keys(tree, mistakes, f"{path}: ")
    layers = []
    for base in bases if isinstance(bases, list) else [bases]:
        layers += _read_layers(
            find_config(f"`extends` in {path}", str(base), path.parent), (*extended_by, path.resolve()), mistakes
        )
    return [*layers, tree]


def _parse_override(override: str) -> dict[str, Any]:
    """Return one `key=value` override as a nested mapping."""
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"An override is written key=value, such as optim.lr=1e-6, not {override!r}.")
    if key.split(".")[0] == "tasks":
        return _parse_task_override(key, text)
    key, text = translate(key, text)
    setting = SETTINGS.get(".".join(key.split(".")[:2]))
    if setting is None or (key.count(".") > 1 and setting.type != dict[str, Any]):
        raise unknown_key(key)
    takes_text = str in alternatives(setting.type)
    if text.startswith('"') or not takes_text:
        check_escapes(text, key)
    try:
        tree = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}={text}"])))
        section, name = key.split(".")[:2]
        value = tree[section][name]
        is_list_of_files = isinstance(value, list) and list[str] in alternatives(setting.type)
        if not takes_text or text == "null" or is_list_of_files or text[:1] in ("'", '"'):
            return tree
    except yaml.YAMLError as error:
        if not takes_text:
            raise UserError(f"{key}: {text!r} is not a YAML value.") from error
    # Text stays as typed: YAML would read `Q: {prompt}` as a mapping and `007` as a number.
    section, name = key.split(".")
    return {section: {name: text}}


def _parse_task_override(key: str, text: str) -> dict[str, Any]:
    """Return an override of `tasks`, in which one setting is read as it is at the top level."""
    parts = key.split(".", 2)
    if len(parts) == 3 and "." in parts[2]:
        with prefixing_errors(task_prefix(parts[1])):
            return {"tasks": {parts[1]: _parse_override(f"{parts[2]}={text}")}}
    check_escapes(text, key)
    try:
        return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.from_dotlist([f"{key}={text}"])))
    except yaml.YAMLError as error:
        raise UserError(f"{key}: {text!r} is not a YAML value.") from error
