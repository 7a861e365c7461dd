"""Verifying a version 1 checkpoint, whose manifest has no checksums, by the CRC-32 that torch stores with a tensor."""

import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex

from megarl.checkpoint.file_range import FileRange
from megarl.checkpoint.manifest import READING_THREADS, DamagedCheckpoint, corrupt_file
from megarl.checkpoint.megatron_files import read_metadata
from megarl.core.errors import UserError


class _Entry(NamedTuple):
    """One zip archive within a shard."""

    offset: int
    length: int
    key: str
    elements: int | None  # None if the entry is not a tensor.


def verify_shards(folder: Path) -> None:
    """Raise DamagedCheckpoint unless every entry in the folder's index is intact. No tensor is held in memory."""
    shards = _entries_by_shard(folder)
    with ThreadPoolExecutor(READING_THREADS) as threads:
        list(threads.map(_verify_shard, shards, shards.values()))


def _entries_by_shard(folder: Path) -> dict[Path, list[_Entry]]:
    """Return the entries of each shard file. The index has no checksum, so its consistency is checked instead."""
    try:
        entries, storage = read_metadata(folder)
    except UserError as error:
        raise DamagedCheckpoint(str(error)) from error
    shards: dict[Path, list[_Entry]] = defaultdict(list)
    try:
        for key, entry in entries.items():
            parts: dict[MetadataIndex, int | None] = {MetadataIndex(key): None}
            if isinstance(entry, TensorStorageMetadata):
                parts = {MetadataIndex(key, chunk.offsets): chunk.sizes.numel() for chunk in entry.chunks}
                for chunk in entry.chunks:
                    if any(at + n > size for at, n, size in zip(chunk.offsets, chunk.sizes, entry.size, strict=True)):
                        raise ValueError(f"a part of {key} lies outside it")
            for index, elements in parts.items():
                place = storage[index]
                shards[folder / place.relative_path].append(_Entry(place.offset, place.length, key, elements))
        for path, found in shards.items():
            found.sort()
            if [0, *(e.offset + e.length for e in found)] != [*(e.offset for e in found), path.stat().st_size]:
                raise ValueError(f"its entries do not add up to {path.name}")
    except Exception as error:  # A damaged pickle can hold almost anything.
        raise corrupt_file(folder / ".metadata", f"{type(error).__name__}: {error}") from error
    return shards


def _verify_shard(path: Path, entries: list[_Entry]) -> None:
    with path.open("rb") as file:
        for entry in entries:
            try:
                file_range: Any = FileRange(file.fileno(), entry.offset, entry.length)
                with zipfile.ZipFile(file_range) as archive:
                    if archive.testzip():
                        raise ValueError("a wrong checksum")
                file_range.seek(0)
                # The archive's own headers have no checksum, and torch reads other fields of them than zipfile does.
                value = torch.load(file_range, map_location="meta", weights_only=True)
                if entry.elements is not None and value.numel() != entry.elements:
                    raise ValueError("a wrong size")
            except Exception as error:  # zipfile and torch each raise many kinds of error.
                raise corrupt_file(path, f"{entry.key} is not as it was written") from error
