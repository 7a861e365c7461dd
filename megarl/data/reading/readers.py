"""Finds the files, Hub data sets and tasks that a setting like `data.train` names, and reads their records."""

import hashlib
import os
import re
from collections import Counter
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from urllib.parse import parse_qsl

from megarl.core.errors import UserError, missing_path
from megarl.core.files import fingerprint, read_json_object, user_path
from megarl.data.fields import with_plain_names
from megarl.data.reading import gym
from megarl.data.reading.formats import READERS, Records, numbered
from megarl.data.reading.shards import folder_files, format_suffix, glob_files, glob_stem, is_glob, uncompressed_name
from megarl.data.reading.tables import KnownColumns

_HUB = "hf://"


@dataclass(frozen=True)
class Source:
    """A source is one entry of a setting. A folder or a glob is one source, however many files it has."""

    given: str  # The entry as the user wrote it.
    name: str  # Labels the problems that have no `data_source` field.
    files: tuple[Path, ...]  # Empty for a data set on the Hub, and for a reasoning-gym task.
    gym_task: gym.GymTask | None = None


def data_sources(setting: str, value: str | list[str] | None) -> list[Source]:
    """Find the files of each entry, and give different sources different names."""
    return _with_unique_names(
        [_source(setting, given) for given in ([value] if isinstance(value, str) else value or [])]
    )


def sources_fingerprint(sources: list[Source]) -> str:
    """Return a short hash of the sources' files, and of all that decides the problems of their reasoning-gym tasks."""
    of_files = fingerprint(file for source in sources for file in source.files)
    tasks = [(gym.installed_version(), *astuple(source.gym_task)) for source in sources if source.gym_task]
    return hashlib.sha256(repr([of_files, tasks]).encode()).hexdigest()[: len(of_files)] if tasks else of_files


def read_records(source: Source, streaming: bool = False) -> Records:
    """Yield each record with its field names in lower case and joined by underscores.

    `streaming` fetches a Hub data set as it is read, and keeps no copy.
    """
    for place, record in read_written_records(source, KnownColumns(), streaming):
        yield place, with_plain_names(record, place)


def read_written_records(source: Source, columns: KnownColumns, streaming: bool = False) -> Records:
    """Yield each record with its field names as the file writes them."""
    if source.gym_task:
        yield from gym.read_task(source.given, source.gym_task)
    elif not source.files:
        yield from _read_hub(source.given, streaming)
    for path in source.files:
        try:
            yield from READERS[format_suffix(path)](path, columns)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def _source(setting: str, given: str) -> Source:
    if given.startswith(_HUB):
        return Source(given, given.removeprefix(_HUB).partition("?")[0], ())
    if given.startswith(gym.PREFIX):
        task = gym.parse_task(setting, given)
        return Source(given, task.name, (), task)
    path = user_path(given)
    if not path.exists():
        if misspelt := re.match(r"reasoning.?gym:", given, re.IGNORECASE):
            raise UserError(f"{setting}: write {gym.PREFIX} in place of {misspelt[0]}")
        if not is_glob(given):
            raise missing_path(setting, path)
        return Source(given, glob_stem(path).resolve().name, tuple(glob_files(setting, path, READERS)))
    if (path / "dataset_dict.json").exists():
        splits = ", ".join(read_json_object(path / "dataset_dict.json").get("splits", []))
        raise UserError(f"{setting}: {path} holds several splits. Name the folder of one: {splits}.")
    if (path / "state.json").exists() and (parts := read_json_object(path / "state.json").get("_data_files")):
        return Source(given, path.resolve().name, tuple(path / part["filename"] for part in parts))
    if path.is_dir():
        return Source(given, path.resolve().name, tuple(folder_files(setting, path, READERS)))
    if format_suffix(path) not in READERS:
        raise UserError(f"{setting}: {path} is neither a folder nor a file ending in {', '.join(READERS)}.")
    return Source(given, uncompressed_name(path).stem, (path,))


def _with_unique_names(sources: list[Source]) -> list[Source]:
    """Lengthen the names that different sources share, until none do."""
    names = {_identity(source): source.name for source in sources}
    longer = {_identity(source): _longer_names(source) for source in sources}
    while True:
        uses = Counter(names.values())
        clashing = [identity for identity, options in longer.items() if options and uses[names[identity]] > 1]
        if not clashing:
            return [replace(source, name=names[_identity(source)]) for source in sources]
        for identity in clashing:
            names[identity] = longer[identity].pop(0)


def _identity(source: Source) -> object:
    """Return a key that is equal for two listings of the same source, so that they keep one name."""
    return tuple(map(os.path.abspath, source.files)) or source.given


def _longer_names(source: Source) -> list[str]:
    """Return ever longer names for a source, to try in order when its name is taken."""
    if source.gym_task:
        return [source.given.removeprefix(gym.PREFIX)]
    if not source.files:
        options = dict(parse_qsl(source.given.partition("?")[2]))
        parts = [source.given.removeprefix(_HUB).partition("?")[0], options.get("config"), options.get("split")]
        return ["/".join(filter(None, parts))]
    path = user_path(source.given)
    if path.is_file():
        path = path.parent / uncompressed_name(path).stem
    elif not path.is_dir():
        path = glob_stem(path)
    folders = Path(os.path.abspath(path)).parts[1:]  # noqa: PTH100
    return [*("/".join(folders[-count:]) for count in range(2, len(folders) + 1)), source.given]


def _read_hub(given: str, streaming: bool) -> Records:
    import datasets

    name, _, query = given.removeprefix(_HUB).partition("?")
    options = dict(parse_qsl(query))
    if set(options) - {"config", "split"}:
        raise UserError(f"{given} must be written {_HUB}NAME?config=CONFIG&split=SPLIT; both are optional.")
    try:
        rows = datasets.load_dataset(
            name, options.get("config"), split=options.get("split", "train"), streaming=streaming
        )
    except Exception as error:  # The library raises many exception types for a wrong name, config or split.
        raise UserError(f"Cannot load {given}: {str(error).strip().splitlines()[0]}") from error
    return numbered(given, rows)
