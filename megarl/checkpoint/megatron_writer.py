"""Writing a Megatron distributed checkpoint with torch's writer, from one process or from every rank.

Nothing here is a collective. Each rank calls `write_shard`, and one process gives all their results to `write_index`.
"""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemWriter, SavePlan, SavePlanner
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from megarl.checkpoint.megatron_files import stacked_shapes
from megarl.checkpoint.slices import Slice
from megarl.core.files import write_json
from megarl.models.architecture import Architecture
from megarl.models.weight_map import Weight
from megarl.models.weight_table import weight_table

_COMMON_STATE = "common_state/shard_0_1"  # Megatron reads this entry from every checkpoint.
_FORMAT = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}


@dataclass(frozen=True)
class PendingSlice:
    """A slice that is to be written. `read` is called once the slice before it is in the file."""

    slice: Slice
    dtype: torch.dtype
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class WrittenShard:
    """The chunks that one file holds, and their places in it."""

    plan: SavePlan
    results: list[WriteResult]


class _LazyPlanner:
    """A SavePlanner that reads each slice only when torch's writer asks. The writer calls no other method."""

    def __init__(self, slices: dict[MetadataIndex, PendingSlice]) -> None:
        self._slices = slices

    def resolve_data(self, item: WriteItem) -> Tensor | io.BytesIO:
        if item.tensor_data:
            return self._slices[item.index].read().reshape(item.tensor_data.chunk.sizes)
        common = io.BytesIO()
        torch.save([{}], common)
        return common


def write_shard(
    folder: Path, shapes: dict[str, tuple[int, ...]], number: int, slices: Sequence[PendingSlice]
) -> WrittenShard:
    """Write the slices to the file `__NUMBER_0.distcp`, and flush it. `shapes` are the model's `stacked_shapes`."""
    items = [_write_item(pending, shapes) for pending in slices]
    planner = _LazyPlanner({item.index: pending for item, pending in zip(items, slices, strict=True)})
    if number == 0:
        items.append(WriteItem(MetadataIndex(_COMMON_STATE), WriteItemType.BYTE_IO))
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    writer.set_up_storage_writer(number == 0, rank=number, use_collectives=False)
    plan = writer.prepare_local_plan(SavePlan(items))
    return WrittenShard(plan, writer.write_data(plan, cast(SavePlanner, planner)).wait())


def write_index(folder: Path, shards: Sequence[WrittenShard]) -> Metadata:
    """Write and return the index of a checkpoint's shards."""
    _, metadata = create_default_global_save_plan([shard.plan for shard in shards], rewrite_index_hints=False)
    FileSystemWriter(folder).finish(metadata, [shard.results for shard in shards])
    write_json(folder / "metadata.json", _FORMAT)
    return metadata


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

    def whole(weight: Weight) -> PendingSlice:
        return PendingSlice(Slice(weight, tuple(map(range, weight.shape))), dtype(weight), lambda: read(weight))

    shapes, files = stacked_shapes(model), _group_into_files([whole(w) for w in weight_table(model)], shard_bytes)
    write_index(folder, [write_shard(folder, shapes, number, file) for number, file in enumerate(files)])


def _write_item(pending: PendingSlice, shapes: dict[str, tuple[int, ...]]) -> WriteItem:
    part, weight = pending.slice, pending.slice.weight
    offsets = torch.Size([*weight.stack_index, *(axis.start for axis in part.ranges)])
    chunk = ChunkStorageMetadata(offsets, torch.Size([*[1] * len(weight.stack_index), *part.shape]))
    data = TensorWriteData(chunk, TensorProperties(dtype=pending.dtype), torch.Size(shapes[weight.key]))
    return WriteItem(MetadataIndex(part.key, offsets), WriteItemType.SHARD, tensor_data=data)


def _group_into_files(slices: list[PendingSlice], limit: float) -> Iterator[list[PendingSlice]]:
    file: list[PendingSlice] = []
    total = 0
    for pending in slices:
        size = pending.slice.elements * pending.dtype.itemsize
        if file and total + size > limit:
            yield file
            file, total = [], 0
        file.append(pending)
        total += size
    yield file
