"""Finds the overrides in a verl command as people paste it, and in the config file that it may name."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megarl.config.verl.dotted import flatten
from megarl.core.text_files import open_text

_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2}|~)(?P<key>[A-Za-z_][\w.@/-]*)(?:=(?P<text>.*))?", re.DOTALL)
_ENTRY_POINT = re.compile(r"[^=\s]*\bmain_\w+(\.py)?")
_CONFIG_FLAGS = {"--config-name": "name", "-cn": "name", "--config-path": "folder", "-cp": "folder"}
_CONFIG_FLAGS |= {"--config-dir": "folder", "-cd": "folder"}
_VERLS_CONFIGS: dict[str, dict[str, Any]] = {"ppo_trainer": {}, "ppo_megatron_trainer": {"model_engine": "megatron"}}


class CommandLine(NamedTuple):
    """What a command sets.

    Attributes:
        from_file: The values of the config that it names, by dotted key. The overrides win over them.
        overrides: The text of each override's value, in the order given. It is None for `~key`.
    """

    from_file: dict[str, Any]
    overrides: list[tuple[str, str | None]]


def read_command_line(arguments: Sequence[str], problems: list[str]) -> CommandLine:
    """Return what the command sets. Each word that cannot be understood adds a message to `problems`."""
    words = iter(_after_entry_point([word for argument in arguments for word in _words(argument)], problems))
    config: dict[str, str] = {}
    overrides: list[tuple[str, str | None]] = []
    for word in words:
        flag, _, value = word.partition("=")
        override = _OVERRIDE.fullmatch(word)
        if flag in _CONFIG_FLAGS:
            config[_CONFIG_FLAGS[flag]] = (value or next(words, "")).strip("'\"")
        elif override and override["prefix"] == "~":
            overrides.append((override["key"], None))
        elif override and override["text"] is not None:
            overrides.append((override["key"], override["text"]))
        else:
            problems.append(f"{word!r} is not an override. Write key=value, in quotes if the value has spaces.")
    name = config.get("name", "ppo_trainer").removesuffix(".yaml")
    if name in _VERLS_CONFIGS:
        return CommandLine(_VERLS_CONFIGS[name], overrides)
    return CommandLine(_read_config(Path(config.get("folder", "."), f"{name}.yaml"), problems), overrides)


def _words(argument: str) -> list[str]:
    """Return an argument without the remains of line continuations. A whole command in one argument is split."""
    text = re.sub(r"\\[ \t]*\r?\n", " ", argument)
    try:
        words = shlex.split(re.sub(r"(?m)^\s*#.*$", "", text))
    except ValueError:
        words = []
    landmarks = [word for word in words if re.match(r"\s*[+~]*\w+(\.\w+)+=", word) or _ENTRY_POINT.fullmatch(word)]
    stripped = [re.sub(r"^[\s\\]+|[\s\\]+$", "", word) for word in (words if len(landmarks) > 1 else [text])]
    return [word for word in stripped if word not in ("", "$@")]  # Scripts end by passing their own arguments on.


def _after_entry_point(words: list[str], problems: list[str]) -> list[str]:
    """Drop a launcher such as `python3 -m verl.trainer.main_ppo`, and a pipe or redirection at the end."""
    end = next((at for at, word in enumerate(words) if re.match(r"\d?>|&|\|", word)), len(words))
    for at, word in enumerate(words[:end]):
        if _ENTRY_POINT.fullmatch(word):
            if not re.search(r"verl[./]trainer[./]main_ppo(_v0)?(\.py)?$", word):
                problems.append(f"{word} has its own trainer and defaults. Only verl.trainer.main_ppo is translated.")
            return words[at + 1 : end]
    return words[:end]


def _read_config(path: Path, problems: list[str]) -> dict[str, Any]:
    """Return the values of a user's Hydra config that builds on one of verl's."""
    if not path.is_file():
        problems.append(f"--config-name: {path} does not exist. Give its folder as --config-path, in full.")
        return {}
    try:
        with open_text(path) as file:
            tree = OmegaConf.to_container(OmegaConf.create(file.read()))
    except (yaml.YAMLError, OmegaConfBaseException, OSError, UnicodeError) as error:
        problems.append(f"{path} cannot be read as YAML: {' '.join(str(error).split())}")
        return {}
    if not isinstance(tree, dict):
        problems.append(f"{path} must hold sections such as `data:`, not a list.")
        return {}
    values: dict[str, Any] = {}
    tree.pop("hydra", None)
    for base in tree.pop("defaults", None) or []:
        if str(base) in _VERLS_CONFIGS:
            values |= _VERLS_CONFIGS[base]
        elif base != "_self_":
            problems.append(f"{path} builds on {base}, which is not read. Copy its values into the file.")
    return values | {key: value for key, value in flatten("", tree) if not key.endswith("_target_")}
