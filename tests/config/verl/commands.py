"""verl commands for the tests, and the config that a command translates to."""

import tempfile
from operator import attrgetter
from pathlib import Path

import pytest

from megarl import UserError, load_config
from megarl.config.verl.translate import translate

GRPO = "@model.path=Qwen/Qwen3-8B data.train_files=train.parquet algorithm.adv_estimator=grpo @rollout.n=4"


def words(text):
    """Split a command at its spaces. `@` is short for verl's long first section."""
    return text.replace("@", "actor_rollout_ref.").split()


def translated(arguments, version=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.yaml")
        path.write_text(translate(words(arguments) if isinstance(arguments, str) else arguments, version).yaml)
        return load_config(path)


def assert_sets(arguments, expected, version=None):
    config = translated(arguments, version)
    assert {key: attrgetter(key)(config) for key in expected} == expected


def problems(arguments):
    """Return the items of the error that a command is refused with."""
    with pytest.raises(UserError) as refusal:
        translate(words(arguments) if isinstance(arguments, str) else arguments)
    return str(refusal.value).split("\n  - ")[1:]
