"""Moving weights between files of either format, tensor-parallel shards and Hugging Face tensors."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from megarl.checkpoint.adapter_folder import AdapterFolder
from megarl.checkpoint.hf_files import HfReader
from megarl.checkpoint.megatron_files import MegatronReader
from megarl.checkpoint.model_folder import ModelFolder
from megarl.checkpoint.peft_files import PeftReader
from megarl.models.architecture import Architecture
from megarl.models.lora import adapter_table
from megarl.models.low_rank import LowRankUpdate
from megarl.models.weight_map import Weight


class Reader(Protocol):
    """Reads the entries of the weight table from a model folder."""

    def dtype(self, weight: Weight) -> torch.dtype:
        """Return the dtype in which the weight is stored."""

    def read(self, weight: Weight, part: range) -> Tensor:
        """Return the range `part` of the Megatron weight, along `weight.dim`."""


def open_reader(folder: ModelFolder) -> Reader:
    """Return the reader for the folder's format. It merges any adapters into the weights that it reads."""
    reader: Reader = (MegatronReader if folder.is_megatron else HfReader)(folder.path, folder.architecture)
    return _MergingReader(reader, folder.adapter, folder.architecture) if folder.adapter else reader


def open_adapter_reader(adapter: AdapterFolder, model: Architecture) -> Reader:
    """Return the reader of the entries of the adapter table."""
    return (MegatronReader if adapter.is_megatron else PeftReader)(adapter.path, model, adapter.lora)


class _MergingReader:
    def __init__(self, base: Reader, adapter: AdapterFolder, model: Architecture) -> None:
        self._base, self._factors = base, open_adapter_reader(adapter, model)
        self._table, self._scale = adapter_table(model, adapter.lora), adapter.lora.scale

    def dtype(self, weight: Weight) -> torch.dtype:
        return self._base.dtype(weight)

    def read(self, weight: Weight, part: range) -> Tensor:
        tensor = self._base.read(weight, part)
        if not (adapters := self._table.get(weight)):
            return tensor
        every_a = [read_whole(self._factors, adapter.a) for adapter in adapters]
        every_b = [read_whole(self._factors, adapter.b) for adapter in adapters]
        return LowRankUpdate(weight, adapters, self._scale, [part], tensor.device).merged(tensor, every_a, every_b)


def read_whole(reader: Reader, weight: Weight) -> Tensor:
    """Return the whole Megatron weight, of shape `weight.shape`."""
    return reader.read(weight, range(weight.shape[weight.dim]))


@torch.no_grad()
def load_shard(reader: Reader, weight: Weight, shard: Tensor, rank: int, size: int) -> None:
    """Fill `shard` with the part of the weight that tensor-parallel rank `rank` of `size` holds."""
    at = 0
    for part in filter(None, weight.shard(rank, size)):
        shard.narrow(weight.dim, at, len(part)).copy_(reader.read(weight, part))
        at += len(part)
    shard.narrow(weight.dim, at, shard.shape[weight.dim] - at).zero_()  # The vocabulary's padding.


def join_shards(weight: Weight, shards: Sequence[Tensor]) -> Tensor:
    """Return the whole weight, without padding, from the shards of all tensor-parallel ranks in rank order."""
    if len(shards) == 1:
        return shards[0]
    pieces = []
    for rank, shard in enumerate(shards):
        at = 0
        for part in weight.shard(rank, len(shards)):
            pieces.append((part.start, shard.narrow(weight.dim, at, len(part))))
            at += len(part)
    return torch.cat([piece for _, piece in sorted(pieces, key=lambda item: item[0])], weight.dim)


def to_hf(weight: Weight, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split a whole Megatron weight into its Hugging Face tensors, and yield each with its name."""
    pieces: dict[str, dict[int, Tensor]] = {}
    for source, piece in zip(weight.sources, tensor.split([source.rows for source in weight.sources]), strict=True):
        pieces.setdefault(source.hf_name, {})[source.start] = piece[:, None] if weight.is_convolution else piece
    for name, parts in pieces.items():
        yield name, parts[0] if len(parts) == 1 else torch.cat([parts[start] for start in sorted(parts)])


def new_value_head(hidden: int, seed: int) -> Tensor:
    """Return a critic's initial output weight, [1, hidden]. It depends on the seed alone, and not on the layout."""
    return 0.02 * torch.randn(1, hidden, generator=torch.Generator().manual_seed(seed))
