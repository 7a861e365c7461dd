"""A reasoning-gym task as a data source, written `reasoning-gym:TASK?size=1000&seed=1&OPTION=VALUE`."""

import importlib.metadata
import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from urllib.parse import unquote

from megarl.core.errors import RunError, UserError
from megarl.data.reading.formats import Records, numbered

PREFIX = "reasoning-gym:"
ENTRY_COLUMN = "gym_entry"
# reasoning-gym seeds item i with seed + i, so seeds 1 and 2 would share all items but one. Each gets a range instead.
ITEMS_PER_SEED = 1_000_000
_LARGEST_SEED = 4000  # The tasks that seed NumPy need every item's seed to be below 2**32.
_DEFAULT_SIZE = 500
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from megarl.data.reading.gym_generator import main; main()"


@dataclass(frozen=True)
class GymTask:
    """Everything that decides which problems are generated."""

    name: str
    size: int
    seed: int
    options: tuple[tuple[str, str], ...]  # The task's own, as text.


@dataclass(frozen=True)
class GymEntry:
    """What a task's scorer needs for one problem. No data file can hold this type, so its pickle is trusted."""

    pickled: bytes  # The task's name, its settings and its entry, whose metadata may hold any Python object.


def installed_version() -> str:
    """Return reasoning-gym's version, or raise UserError if it is not installed."""
    try:
        return importlib.metadata.version("reasoning-gym")
    except importlib.metadata.PackageNotFoundError:
        raise UserError("reasoning-gym is not installed. Run `make install-reasoning-gym`.") from None


def parse_task(setting: str, given: str) -> GymTask:
    """Return the task that a source names. Without a seed, held-out problems differ from those that are trained on."""
    installed_version()
    name, _, query = given.removeprefix(PREFIX).partition("?")
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):  # parse_qsl would turn the operator + into a space.
        key, equals, value = (unquote(part).strip() for part in pair.partition("="))
        if not equals or key in options:
            raise UserError(f"{setting}: write each option of {given} once, as NAME=VALUE, with & between them.")
        options[key] = value

    def whole_number(key: str, default: int, least: int, most: int) -> int:
        text = options.pop(key, str(default))
        if not text.isdecimal() or not least <= int(text) <= most:
            raise UserError(f"{setting}: {key} in {given} must be a whole number from {least} to {most}.")
        return int(text)

    size = whole_number("size", _DEFAULT_SIZE, 1, ITEMS_PER_SEED)
    seed = whole_number("seed", _LARGEST_SEED if setting.endswith("data.eval") else 0, 0, _LARGEST_SEED)
    return GymTask(name.strip().strip("/"), size, seed, tuple(sorted(options.items())))


def read_task(given: str, task: GymTask) -> Records:
    """Generate the task's problems.

    It takes a process with a fixed hash seed. Some tasks draw from sets of strings, and would otherwise give a resumed
    run other problems.
    """
    generator = subprocess.run(
        [sys.executable, "-P", "-W", "ignore", "-c", _PROGRAM, *map(str, sys.path)],
        input=pickle.dumps(task),
        capture_output=True,
        env=os.environ | {"PYTHONHASHSEED": "0"},
    )
    if generator.returncode:
        cause = generator.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(f"Generating {given} ended with status {generator.returncode}. {cause}")
    result = pickle.loads(generator.stdout)
    if isinstance(result, UserError):
        raise UserError(f"{given}: {result}")
    return numbered(given, result)
