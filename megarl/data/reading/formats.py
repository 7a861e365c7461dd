"""Reads one data file according to its format. Each record is paired with its place, for error messages.

JSON is parsed by the standard library. `datasets.load_dataset("json")` turns the answer "2020-01-01" into a date,
refuses integers beyond 64 bits, and names no line in its errors.
"""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from megarl.core.errors import UserError
from megarl.data.fields import field_name
from megarl.data.numbers import parse_float
from megarl.data.reading.delimited import read_delimited
from megarl.data.reading.nested import flatten_document
from megarl.data.reading.tables import KnownColumns
from megarl.data.reading.text import MAX_DOCUMENT, parse_json, parse_json_line, read_lines
from megarl.data.reading.workbooks import read_workbook

Records = Iterator[tuple[str, dict[str, Any]]]
_decode_exactly = json.JSONDecoder(parse_float=parse_float).decode


def numbered(place: str, records: Iterable[Any]) -> Records:
    """Yield each record with `PLACE, row N` as its place, and refuse any that is not a mapping."""
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise UserError(f"{place}, row {number} must be an object, not a {type(record).__name__}.")
        yield f"{place}, row {number}", record


def _read_jsonl(path: Path, _: KnownColumns) -> Records:
    """Read JSON lines, or a list, since published files often have each other's suffix."""
    is_list = next(filter(str.strip, read_lines(path)), "").lstrip().startswith("[")
    return _read_document(path) if is_list else _read_json_lines(path)


def _read_json(path: Path, _: KnownColumns) -> Records:
    """Read one JSON value, or JSON lines. Within one value, two objects always have a comma between them."""
    lines = filter(None, map(str.strip, read_lines(path, MAX_DOCUMENT)))
    is_lines = next(lines, "").endswith("}") and next(lines, "").startswith("{")
    return _read_json_lines(path) if is_lines else _read_document(path)


def _read_json_lines(path: Path) -> Records:
    name = str(path)
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            place = f"{name}, line {number}"
            yield place, parse_json_line(line, place, _decode_exactly)


def _read_document(path: Path) -> Records:
    text = io.StringIO()
    for line in read_lines(path, MAX_DOCUMENT):
        if text.write(line) and text.tell() > MAX_DOCUMENT:
            raise UserError(f"{path} has more than {MAX_DOCUMENT:,} characters. Save it as JSON lines, in a .jsonl.")
    return numbered(str(path), flatten_document(parse_json(text.getvalue(), str(path), _decode_exactly)))


def _read_arrow(path: Path, columns: KnownColumns) -> Records:
    import pyarrow.parquet  # Slow to import, and many runs never need it.

    try:
        is_parquet = path.suffix.lower() == ".parquet"
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024) if is_parquet else pyarrow.ipc.open_stream(path)
        yield from numbered(str(path), (row for batch in batches for row in _arrow_rows(batch, columns)))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{path} is not a readable {path.suffix[1:]} file: {error}") from error


def _arrow_rows(batch: Any, columns: KnownColumns) -> list[dict[str, Any]]:
    import pyarrow

    for number, column in enumerate(batch.schema):
        if pyarrow.types.is_float32(column.type) and field_name(column.name) in columns.answers:
            # Widened directly, 0.1 would become 0.10000000149011612.
            batch = batch.set_column(number, column.name, batch[number].cast("string").cast("float64"))
        elif pyarrow.types.is_timestamp(column.type) and column.type.unit == "ns":
            # Nanoseconds would arrive as pandas' own type, and every reward process would import pandas.
            in_microseconds = batch[number].cast(pyarrow.timestamp("us", column.type.tz), safe=False)
            batch = batch.set_column(number, column.name, in_microseconds)
    return list(batch.to_pylist())


READERS: dict[str, Callable[[Path, KnownColumns], Records]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".parquet": _read_arrow,
    ".arrow": _read_arrow,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".xlsx": read_workbook,
}
