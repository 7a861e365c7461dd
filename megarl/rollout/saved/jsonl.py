"""A saved rollout as one text file, with a JSON object for each row, in training order. See `RolloutFormat`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megarl.core.errors import UserError
from megarl.core.files import publish
from megarl.data.reading.text import parse_json_line
from megarl.rollout.saved.formats import Address, NumberedRecords
from megarl.rollout.saved.records import Parse, SavedRow


def write_part(path: Path, groups: Iterable[NumberedRecords]) -> list[int]:
    with path.open("wb") as file:
        return [file.write("".join(map(to_line, records)).encode()) for _, records in groups]


def join_parts(folder: Path, groups: Sequence[tuple[Path, int]], path: Path) -> None:
    offsets = dict.fromkeys((part for part, _ in groups), 0)
    with (folder / path.name).open("wb") as joined:
        for part, size in groups:
            with part.open("rb") as file:
                file.seek(offsets[part])
                offsets[part] += joined.write(file.read(size))
    publish(folder / path.name, path)


def scan(path: Path, parse: Parse, share: int, shares: int) -> Iterator[tuple[Address, SavedRow]]:
    """Yield the lines that begin in one range of the file's bytes. A line's address is its first byte."""
    size = path.stat().st_size
    start, end = size * share // shares, size * (share + 1) // shares
    with path.open("rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        while (offset := file.tell()) < end and (line := file.readline()):
            if line.strip():
                yield (offset,), _parse_line(line, path, offset, parse)


def read(path: Path, parse: Parse, addresses: Iterable[Address]) -> Iterator[SavedRow]:
    with path.open("rb") as file:
        for (offset,) in addresses:
            file.seek(offset)
            yield _parse_line(file.readline(), path, offset, parse)


def to_line(record: dict[str, Any]) -> str:
    """Return a row's record as a line of JSON."""
    return json.dumps(record, default=lambda value: value.tolist() if type(value) is np.ndarray else str(value)) + "\n"


def _parse_line(line: bytes, path: Path, offset: int, parse: Parse) -> SavedRow:
    try:
        return parse(parse_json_line(line, ""), "")
    except UserError:
        place = f"{path}, line {_line_number(path, offset)}"  # Counting the lines reads all before this one.
    return parse(parse_json_line(line, place), place)


def _line_number(path: Path, offset: int) -> int:
    with path.open("rb") as file:
        return next(number for number, _ in enumerate(file, 1) if file.tell() > offset)
