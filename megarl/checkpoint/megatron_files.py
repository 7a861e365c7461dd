"""Reading a Megatron distributed checkpoint, a slice at a time, in one process."""

import io
import math
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

from megarl.checkpoint.file_range import FileRange
from megarl.checkpoint.hf_index import check_tensors
from megarl.checkpoint.slices import Slice
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.lora import Lora, saved_table
from megarl.models.weight_map import Weight

type ChunksByWeight = dict[tuple[int, ...], list[ChunkStorageMetadata]]  # By the weight's `stack_index`.

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "BytesStorageMetadata",
        "ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", "float32", "bfloat16", "float16", "float64"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}  # fmt: skip


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles a checkpoint's index, allowing only torch's metadata classes. A pickle could call any function."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which could run code")
        return super().find_class(module, name)


def read_metadata(folder: Path) -> tuple[dict[str, Any], dict[MetadataIndex, Any]]:
    """Return a checkpoint's index: its entries by key, and the file and offset of each of their chunks."""
    try:
        metadata = _MetadataUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
        for place in metadata.storage_data.values():
            if Path(place.relative_path).name != place.relative_path or place.transform_descriptors:
                raise ValueError(f"{place.relative_path} is not a plain file in it")
        return metadata.state_dict_metadata, metadata.storage_data
    except Exception as error:  # A damaged pickle raises almost anything.
        raise UserError(f"{folder / '.metadata'} is refused: {error}.") from error


def stacked_shapes(model: Architecture, lora: Lora | None = None) -> dict[str, tuple[int, ...]]:
    """Return the shape of each checkpoint entry, with its leading axes for stacked layers and experts."""
    # The table is in order, so the last weight under each key has the highest indices.
    return {w.key: (*(index + 1 for index in w.stack_index), *w.shape) for w in saved_table(model, lora)}


def chunks_by_weight(entry: TensorStorageMetadata, stacked_axes: int) -> ChunksByWeight:
    """Group an entry's chunks by the layer and expert that they belong to."""
    chunks = defaultdict(list)
    for chunk in entry.chunks:
        chunks[tuple(chunk.offsets[:stacked_axes])].append(chunk)
    return chunks


class MegatronReader:
    """Reads slices of weights and optimizer state from a checkpoint saved with any layout. See `weights.Reader`."""

    def __init__(self, folder: Path, model: Architecture, lora: Lora | None = None) -> None:
        """With `lora`, the checkpoint holds those adapters in place of the weights."""
        self._folder = folder
        self._entries, self._storage = read_metadata(folder)
        self._chunks: dict[str, ChunksByWeight] = {}
        stored = {
            key: tuple(entry.size)
            for key, entry in self._entries.items()
            if isinstance(entry, TensorStorageMetadata) and not key.startswith("optimizer.")
        }
        for weight in saved_table(model, lora):
            if weight.split == "vocabulary" and stored.get(weight.key, (0,))[0] > model.vocabulary:
                stored[weight.key] = (model.vocabulary, *stored[weight.key][1:])  # Padded for some TP size.
        check_tensors(folder, stacked_shapes(model, lora), stored)

    def check_runs_no_code(self) -> None:
        """Raise UserError if loading the folder could run code.

        Call this before Megatron opens it, since Megatron unpickles non-tensor entries without restriction.
        """
        for key, entry in self._entries.items():
            if not isinstance(entry, TensorStorageMetadata):
                with self._archive(MetadataIndex(key)) as archive:
                    torch.load(archive, map_location="cpu", weights_only=True)
        if (self._folder / "common.pt").exists():
            raise UserError(f"{self._folder / 'common.pt'} is not part of megarl's format. Remove it.")

    def dtype(self, weight: Weight) -> torch.dtype:
        dtype: torch.dtype = self._entries[weight.key].properties.dtype
        return dtype

    def read(self, weight: Weight, part: range) -> Tensor:
        ranges = tuple(part if dim == weight.dim else range(size) for dim, size in enumerate(weight.shape))
        return self.read_slice(Slice(weight, ranges))

    def read_slice(self, wanted: Slice) -> Tensor:
        """Return a slice in its stored dtype. Only the rows that it overlaps are read from the files."""
        key, stack_index = wanted.key, wanted.weight.stack_index
        if key not in self._entries:
            raise UserError(f"{self._folder}: {key} is missing.")
        axes, filled = len(stack_index), 0
        if key not in self._chunks:
            self._chunks[key] = chunks_by_weight(self._entries[key], axes)
        result = torch.empty(wanted.shape, dtype=self._entries[key].properties.dtype)
        for chunk in self._chunks[key].get(stack_index, []):
            source, target = [], []
            for axis, offset, size in zip(wanted.ranges, chunk.offsets[axes:], chunk.sizes[axes:], strict=True):
                start, stop = max(axis.start, offset), min(axis.stop, offset + size)
                source.append(slice(start - offset, stop - offset))
                target.append(slice(start - axis.start, stop - axis.start))
            if all(overlap.start < overlap.stop for overlap in source):
                rows = self._read_rows(MetadataIndex(key, chunk.offsets), chunk.sizes[axes:], source[0])
                filled += result[tuple(target)].copy_(rows[:, *source[1:]]).numel()
                del rows
        if filled != result.numel():
            raise UserError(f"{self._folder}: part of {key} {list(stack_index)} is missing.")
        return result

    def _read_rows(self, index: MetadataIndex, shape: torch.Size, rows: slice) -> Tensor:
        """Return some rows of a chunk. torch's own reader would load all of it, which can be a whole embedding."""
        with self._archive(index) as archive:
            stored = torch.load(archive, map_location="meta", weights_only=True)
            if not isinstance(stored, Tensor) or not stored.is_contiguous() or stored.numel() != shape.numel():
                raise RuntimeError("it is not the tensor that the index describes")
            result = torch.empty(rows.stop - rows.start, *shape[1:], dtype=stored.dtype)
            skipped = stored.storage_offset() + rows.start * math.prod(shape[1:])
            # On the meta device, torch notes where in the archive a storage's bytes begin.
            archive.seek(stored.untyped_storage()._checkpoint_offset + skipped * stored.itemsize)
            unread = memoryview(result.view(-1).view(torch.uint8).numpy())
            while unread:
                if not (count := archive.readinto(unread)):
                    raise EOFError
                unread = unread[count:]
            return result

    @contextmanager
    def _archive(self, index: MetadataIndex) -> Iterator[Any]:
        """Yield the archive of one chunk or object as a file. A failure to read it becomes a UserError."""
        place = self._storage[index]
        path = self._folder / place.relative_path
        try:
            with path.open("rb", buffering=0) as file:
                yield FileRange(file.fileno(), place.offset, place.length)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(f"{path}: {index.fqn} is damaged, or holds more than plain data.") from error
