"""Reading and writing the weights of a Megatron distributed checkpoint, a tensor at a time, in one process."""

import io
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemWriter, SavePlan, SavePlanner, TensorStorageMetadata
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from megarl.checkpoint.hf_index import check_tensors
from megarl.core.errors import UserError
from megarl.core.files import write_json
from megarl.models.architecture import Architecture
from megarl.models.weight_map import Weight
from megarl.models.weight_table import weight_table

_COMMON_STATE = "common_state/shard_0_1"  # Megatron reads this entry from every checkpoint.
_FORMAT = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}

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


class MegatronReader:
    """Reads weights, or parts of them, from a Megatron checkpoint saved with any layout. See `weights.Reader`."""

    def __init__(self, folder: Path, model: Architecture) -> None:
        self._folder = folder
        self._entries, self._storage = read_metadata(folder)
        expected = _stacked_shapes(model)
        stored = {
            key: tuple(entry.size)
            for key, entry in self._entries.items()
            if isinstance(entry, TensorStorageMetadata) and not key.startswith("optimizer.")
        }
        for weight in weight_table(model):
            if weight.split == "vocabulary" and stored.get(weight.key, (0,))[0] > model.vocabulary:
                stored[weight.key] = (model.vocabulary, *stored[weight.key][1:])  # Padded for some TP size.
        check_tensors(folder, expected, stored)
        self._chunks: dict[tuple[str, tuple[int, ...]], list[ChunkStorageMetadata]] = {}
        for key, axes in {(weight.key, len(weight.stack_index)) for weight in weight_table(model)}:
            for chunk in self._entries[key].chunks:
                self._chunks.setdefault((key, tuple(chunk.offsets[:axes])), []).append(chunk)

    def check_runs_no_code(self) -> None:
        """Raise UserError if loading the folder could run code.

        Call this before Megatron opens it, since Megatron unpickles non-tensor entries without restriction.
        """
        for key, entry in self._entries.items():
            if not isinstance(entry, TensorStorageMetadata):
                self._load(MetadataIndex(key))
        if (self._folder / "common.pt").exists():
            raise UserError(f"{self._folder / 'common.pt'} is not part of megarl's format. Remove it.")

    def dtype(self, weight: Weight) -> torch.dtype:
        dtype: torch.dtype = self._entries[weight.key].properties.dtype
        return dtype

    def read(self, weight: Weight, part: range) -> Tensor:
        wanted = [part if dim == weight.dim else range(size) for dim, size in enumerate(weight.shape)]
        result = torch.empty([len(axis) for axis in wanted], dtype=self.dtype(weight))
        axes, filled = len(weight.stack_index), 0
        for chunk in self._chunks.get((weight.key, weight.stack_index), []):
            source, target = [], []
            for axis, offset, size in zip(wanted, chunk.offsets[axes:], chunk.sizes[axes:], strict=True):
                start, stop = max(axis.start, offset), min(axis.stop, offset + size)
                source.append(slice(start - offset, stop - offset))
                target.append(slice(start - axis.start, stop - axis.start))
            if all(overlap.start < overlap.stop for overlap in source):
                stored = self._load(MetadataIndex(weight.key, chunk.offsets)).reshape(chunk.sizes[axes:])
                filled += result[tuple(target)].copy_(stored[tuple(source)]).numel()
                del stored
        if filled != result.numel():
            raise UserError(f"{self._folder}: part of {weight.key} {list(weight.stack_index)} is missing.")
        return result

    def _load(self, index: MetadataIndex) -> Any:
        place = self._storage[index]
        path = self._folder / place.relative_path
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                return torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise UserError(f"{path}: {index.fqn} is damaged, or holds more than plain data.") from error


class _LazyPlanner:
    """A SavePlanner that reads each weight only when torch's writer asks. The writer calls no other method."""

    def __init__(self, read: Callable[[Weight], Tensor], weights: dict[MetadataIndex, Weight]) -> None:
        self._read, self._weights = read, weights

    def resolve_data(self, item: WriteItem) -> Tensor | io.BytesIO:
        if item.tensor_data:
            return self._read(self._weights[item.index]).reshape(item.tensor_data.chunk.sizes)
        common = io.BytesIO()
        torch.save([{}], common)
        return common


def write_megatron(
    folder: Path,
    model: Architecture,
    read: Callable[[Weight], Tensor],
    dtype: Callable[[Weight], torch.dtype],
    shard_bytes: float,
) -> None:
    """Write every weight as a Megatron checkpoint, getting each from `read`.

    torch's writer keeps a file's tensors in memory until it closes the file, so files are limited to `shard_bytes`.
    """
    shapes, weights, items = _stacked_shapes(model), {}, []
    for weight in weight_table(model):
        offsets = torch.Size([*weight.stack_index, *[0] * len(weight.shape)])
        chunk = ChunkStorageMetadata(offsets, torch.Size([*[1] * len(weight.stack_index), *weight.shape]))
        data = TensorWriteData(chunk, TensorProperties(dtype=dtype(weight)), torch.Size(shapes[weight.key]))
        items.append(WriteItem(MetadataIndex(weight.key, offsets), WriteItemType.SHARD, tensor_data=data))
        weights[items[-1].index] = weight
    files = list(_group_into_files(items, shard_bytes))
    files[0].append(WriteItem(MetadataIndex(_COMMON_STATE), WriteItemType.BYTE_IO))
    plans, metadata = create_default_global_save_plan([SavePlan(file) for file in files])
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(True)
    planner = cast(SavePlanner, _LazyPlanner(read, weights))
    writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan in writer.prepare_global_plan(plans)])
    write_json(folder / "metadata.json", _FORMAT)


def _group_into_files(items: list[WriteItem], limit: float) -> Iterator[list[WriteItem]]:
    file: list[WriteItem] = []
    total = 0
    for item in items:
        assert item.tensor_data
        size = item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
        if file and total + size > limit:
            yield file
            file, total = [], 0
        file.append(item)
        total += size
    yield file


def _stacked_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Return the shape of each checkpoint entry, with its leading axes for stacked layers and experts."""
    # The table is in order, so the last weight under each key has the highest indices.
    return {w.key: (*(index + 1 for index in w.stack_index), *w.shape) for w in weight_table(model)}
