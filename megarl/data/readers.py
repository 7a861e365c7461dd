"""Files to records, each with the place that it came from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.errors import UserError, missing_path
from megarl.files import user_path

Records = Iterator[tuple[str, dict[str, Any]]]


def data_paths(setting: str, value: str | list[str] | None) -> list[Path]:
    paths = [user_path(name) for name in ([value] if isinstance(value, str) else value or [])]
    for path in paths:
        if not path.exists():
            raise missing_path(setting, path)
        if path.is_dir() or path.suffix.lower() not in _READERS:
            raise UserError(f"{setting}: {path} is not a .jsonl or .parquet file.")
    return paths


def read_records(path: Path) -> Records:
    try:
        yield from _READERS[path.suffix.lower()](path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error


def parse_json_line(line: bytes, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{place} is not UTF-8 text. Save the file as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise UserError(f"{place} is not valid JSON: {error.msg} at column {error.pos + 1}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place} is too deeply nested, or holds too long a number.") from error
    if not isinstance(record, dict):
        raise UserError(f"{place} must be one JSON object, not a {type(record).__name__}.")
    return record


def _read_jsonl(path: Path) -> Records:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                place = f"{path}, line {number}"
                yield place, parse_json_line(line, place)


def _read_parquet(path: Path) -> Records:
    import pyarrow.parquet  # Slow to import, and most runs never need it.

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", record
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable parquet file: {error}") from error


_READERS = {".jsonl": _read_jsonl, ".parquet": _read_parquet}
