"""Turns the arguments of `python -m verl.trainer.main_ppo` into the text of a megarl config."""

import difflib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from megarl.config.load import load_config
from megarl.config.values import SETTINGS
from megarl.config.verl.command_line import read_command_line
from megarl.config.verl.draft import Draft
from megarl.config.verl.hydra_values import resolve
from megarl.config.verl.keys import KEYS
from megarl.config.verl.other_keys import HARMLESS, UNSUPPORTED, is_harmless, unsupported
from megarl.config.verl.parts import advantages, layout, loss, model, rewards, run, sampling, updates
from megarl.config.verl.releases import RELEASES, Release, likely_release
from megarl.config.verl.script import Script
from megarl.core.errors import UserError

# Later parts read what earlier ones have set.
_PARTS = (model, sampling, run, advantages, loss, updates, rewards, layout)


class Translation(NamedTuple):
    """A config as YAML, and the differences from verl that its first lines also list."""

    yaml: str
    warnings: list[str]


def translate(arguments: Sequence[str], version: str | None = None) -> Translation:
    """Translate a verl command. Raise one UserError that lists everything in it that cannot be translated.

    `version` names the release of verl whose defaults apply. By default the script's keys decide.
    """
    problems: list[str] = []
    values = resolve(read_command_line(arguments, problems), problems)
    if not values and not problems:
        raise UserError("Give the overrides of a verl script, such as data.train_files=train.parquet.")
    release, fork_key = (_named_release(version), None) if version else likely_release(values)
    script = Script(values, release, problems)
    draft = Draft(script, problems)
    if fork_key:
        draft.warn(
            f"The defaults are those of verl {release.name}, since {fork_key} belongs to a fork of that release. "
            "--verl-version chooses another."
        )
    for part in _PARTS:
        part.translate(script, draft)
    draft.refuse_invalid_values()
    comments = _account_for_other_keys(script, draft)
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise UserError(f"These settings cannot be translated. Change or remove them; see docs/verl.md.{listed}")
    text = draft.to_yaml(f"Translated from verl {release.name} by `megarl from-verl`.", comments)
    _check_loads(text)
    return Translation(text, draft.warnings)


def _named_release(version: str) -> Release:
    if release := RELEASES.get(".".join(version.removeprefix("v").split(".")[:2])):
        return release
    raise UserError(f"--verl-version must be one of {', '.join(RELEASES)}, not {version}. Choose the nearest.")


def _account_for_other_keys(script: Script, draft: Draft) -> dict[str, list[str]]:
    """Refuse or list each key that no setting follows from, so that none is dropped without a word."""
    used = {source for setting in draft.settings.values() for source in setting.sources}
    idle, harmless = [*script.superseded], []
    for key, value in script.given.items():
        if key in used:
            continue
        feature = unsupported(key)
        if key in KEYS or (key.startswith("critic.") and not script.has_critic):
            idle.append(script.show(key))
        elif feature and value is not None and value not in feature.off:
            draft.refuse(key, feature.reason)
        elif feature:
            idle.append(script.show(key))
        elif is_harmless(key):
            harmless.append(script.show(key))
        else:
            draft.refuse(key, _unknown(key))
    return {
        "These need no setting in this run:": idle,
        "These only tune verl's speed, memory or logs, and megarl makes its own choices:": harmless,
    }


def _unknown(key: str) -> str:
    if key in SETTINGS:
        return "this is megarl's own key, so pass it to `megarl train`"
    names = [name for name in (*KEYS, *UNSUPPORTED, *HARMLESS) if "*" not in name]
    close = difflib.get_close_matches(key, names, n=1, cutoff=0.92)
    return "this key is unknown, so it may change the result" + (f". The nearest is {close[0]}" if close else "")


def _check_loads(text: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "translated.yaml")
        path.write_text(text, encoding="utf-8")
        try:
            load_config(path)
        except UserError as error:
            raise UserError(f"megarl refuses the translated config; docs/verl.md maps the keys. {error}") from error
