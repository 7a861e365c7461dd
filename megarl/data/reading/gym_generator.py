"""The process that checks a reasoning-gym task's options and generates its problems. `gym.py` starts it."""

import contextlib
import dataclasses
import pickle
import sys
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from megarl.core.errors import UserError, nearest
from megarl.data.reading.gym import ENTRY_COLUMN, ITEMS_PER_SEED, GymEntry, GymTask


def main() -> None:
    """Read a pickled GymTask from standard input, and write its pickled records or a UserError."""
    task = pickle.load(sys.stdin.buffer)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Some tasks print.
            result = _records(task)
    except UserError as error:
        pickle.dump(error, sys.stdout.buffer)
    else:
        pickle.dump(result, sys.stdout.buffer)


def _records(task: GymTask) -> list[dict[str, Any]]:
    from reasoning_gym.factory import DATASETS, create_dataset

    if task.name == "composite":
        raise UserError("`composite` is not supported. List each of its tasks as a source of its own.")
    if task.name not in DATASETS:
        raise UserError(f"reasoning-gym has no task {task.name!r}. Did you mean {nearest(task.name, DATASETS)}?")
    kinds = {field.name: field.type for field in dataclasses.fields(DATASETS[task.name][1])}
    settings = {key: _option(key, text, kinds) for key, text in task.options}
    settings |= {"size": task.size, "seed": task.seed * ITEMS_PER_SEED}
    try:
        dataset = create_dataset(task.name, **settings)
        entries = [dataset[index] for index in range(task.size)]
    except Exception as error:  # Tasks check their options with `assert`, or fail on them while generating.
        raise UserError(f"the task fails with these options: {str(error) or type(error).__name__}") from error
    return [
        {
            "prompt": entry["question"],
            "answer": entry["answer"],
            ENTRY_COLUMN: GymEntry(pickle.dumps((task.name, settings, entry))),
        }
        for entry in entries
    ]


def _option(key: str, text: str, kinds: dict[str, Any]) -> Any:
    """Convert an option to the type that the task declares for it. A list is written as in YAML."""
    if key not in kinds:
        raise UserError(f"the task has no option {key}. Did you mean {nearest(key, kinds)}? It has {', '.join(kinds)}.")
    # A task that declares `tuple[str]` means one of any length.
    adapter = TypeAdapter(tuple[str, ...] if kinds[key] == tuple[str] else kinds[key])
    with contextlib.suppress(ValidationError):
        return adapter.validate_python(text)
    try:
        return adapter.validate_python(yaml.safe_load(text))
    except ValidationError as error:
        raise UserError(f"{key}={text} is not valid. {error.errors()[0]['msg']}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{key}={text} is not valid. Write a list as in YAML, such as ['+', '*'].") from error
