"""A saved rollout as a folder of parquet files, one for each worker. See `RolloutFormat`.

The columns are a record's keys, and `row`, which gives the training order. Each group is one of parquet's row groups,
so it can be read without the others. A single parquet file is read too, as pandas writes one.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from megarl.core.errors import UserError
from megarl.core.files import publish
from megarl.rollout.saved.formats import Address, NumberedRecords
from megarl.rollout.saved.records import Parse, SavedRow

# A group's routes can have more than 2 GiB, which is all that `binary` can hold.
_FIELD = pa.struct(
    {"name": pa.string(), "dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.large_binary()}
)
_SCHEMA = pa.schema(
    {
        "format_version": pa.int32(),
        "row": pa.int64(),
        "group": pa.int64(),
        "episode": pa.int64(),
        "reward": pa.float64(),
        "correct": pa.bool_(),
        **dict.fromkeys(["status", "kind", "source", "answer", "response"], pa.string()),
        "truncated": pa.bool_(),
        "weight_version": pa.int32(),
        **dict.fromkeys(["prompt_ids", "output_ids"], pa.list_(pa.int32())),
        "logprobs": pa.list_(pa.float32()),
        "weight_versions": pa.list_(pa.int32()),
        "transcript": pa.string(),
        "fields": pa.list_(_FIELD),
        "routes": _FIELD,
        "extras": pa.map_(pa.string(), pa.float64()),
    }
)
_ARRAYS = ("prompt_ids", "output_ids", "logprobs")
_NOT_READ = ("response", "weight_version", "weight_versions", "transcript")  # A replay does not use these.


def write_part(path: Path, groups: Iterable[NumberedRecords]) -> list[int]:
    sizes = []
    with pq.ParquetWriter(path, _SCHEMA, compression="zstd", write_page_checksum=True) as writer:
        for first_row, records in groups:
            rows = [_to_columns(record) | {"row": row} for row, record in enumerate(records, first_row)]
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
            sizes.append(len(rows))
    return sizes


def join_parts(folder: Path, groups: Sequence[tuple[Path, int]], path: Path) -> None:
    publish(folder, path)


def scan(path: Path, parse: Parse, share: int, shares: int) -> Iterator[tuple[Address, SavedRow]]:
    """Yield the rows of some row groups. An address is a row's `row`, its file, its row group and its place in that."""
    parts = _parts(path)
    # With more shares than files, several shares divide each file's row groups.
    readers = max(shares // max(len(parts), 1), 1)
    for turn in range(share, len(parts) * readers, shares):
        number, reader = divmod(turn, readers)
        with _opened(parts[number]) as file:
            for row_group in range(reader, file.num_row_groups, readers):
                for offset, record in enumerate(_read_row_group(file, row_group)):
                    place = _place(parts[number], row_group, offset)
                    if type(record.get("row")) is not int:
                        raise UserError(f"{place}: `row` must be a whole number, which gives the training order.")
                    yield (record["row"], number, row_group, offset), parse(record, place)


def read(path: Path, parse: Parse, addresses: Iterable[Address]) -> Iterator[SavedRow]:
    parts = _parts(path)
    for (number, row_group), neighbours in groupby(addresses, key=lambda address: address[1:3]):
        with _opened(parts[number]) as file:
            records = _read_row_group(file, row_group)
        for *_, offset in neighbours:
            yield parse(records[offset], _place(parts[number], row_group, offset))


def _parts(path: Path) -> list[Path]:
    """Return a rollout's files. megarl's own are named like `part-00003-of-00008.parquet`, so a lost one shows."""
    if path.is_file():
        return [path]
    parts = sorted(part for part in path.glob("*.parquet") if not part.name.startswith((".", "_")))
    expected = parts[0].stem.partition("-of-")[2] if parts else ""
    if expected.isdecimal() and int(expected) != len(parts):
        raise UserError(
            f"{path} was saved as {int(expected)} files, and has {len(parts)}. Copy the whole folder again."
        )
    return parts


def _place(part: Path, row_group: int, offset: int) -> str:
    return f"{part}, row {offset} of row group {row_group}"


@contextmanager
def _opened(part: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(part, page_checksum_verification=True) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{part} cannot be read as parquet: {error}") from error


def _to_columns(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record with the types of `_SCHEMA`. An environment may have put any type in a label."""
    columns = dict(record)
    for name in ("status", "kind", "source", "answer", "response"):
        # UTF-8 has no form for a lone surrogate, which users' JSON can hold.
        columns[name] = str(record[name]).encode(errors="backslashreplace").decode()
    columns |= {"reward": float(record["reward"]), "correct": bool(record["correct"])}
    columns["truncated"] = bool(record["truncated"])
    if "transcript" in record:
        columns["transcript"] = json.dumps(record["transcript"], default=str)
    columns["fields"] = [_to_field(name, saved) for name, saved in record.get("fields", {}).items()]
    if "routes" in record:
        columns["routes"] = _to_field("routes", record["routes"])
    return columns


def _to_field(name: str, saved: dict[str, Any]) -> dict[str, Any]:
    return {"name": name, "dtype": saved["dtype"], "shape": saved["shape"], "data": saved["values"].tobytes()}


def _read_row_group(file: Any, row_group: int) -> list[dict[str, Any]]:
    """Return the records of a row group. Per-token columns stay arrays, since lists of 32k numbers are slow."""
    names = [name for name in file.schema_arrow.names if name not in _NOT_READ]
    table = file.read_row_group(row_group, columns=names, use_threads=False)
    arrays = [name for name in _ARRAYS if name in names and hasattr(table[name].type, "value_type")]
    records: list[dict[str, Any]] = table.drop_columns(arrays).to_pylist()
    for name in arrays:
        for record, cell in zip(records, table[name], strict=True):
            record[name] = cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None
    for record in records:
        fields = record.get("fields")
        if isinstance(fields, list) and all(isinstance(field, dict) for field in fields):
            record["fields"] = {field.get("name"): field | {"values": _values(field)} for field in fields}
        if hasattr(table.schema.field("extras").type if "extras" in names else None, "item_type"):  # A map.
            record["extras"] = dict(record["extras"] or ())
        if isinstance(routes := record.get("routes"), dict):
            routes["values"] = _values(routes)
    return records


def _values(field: dict[str, Any]) -> Any:
    """Return a field's numbers, or None if its bytes are not such, which the parser then refuses."""
    try:
        return np.frombuffer(field["data"], field["dtype"])
    except (KeyError, TypeError, ValueError):
        return None
