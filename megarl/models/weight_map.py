"""How one Megatron weight is assembled from Hugging Face tensors and split over ranks. Imports no torch.

A Megatron weight is a concatenation of row ranges of Hugging Face tensors. A tensor-parallel shard is one or more
ranges of that concatenation.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

# How tensor parallelism splits a weight:
#   none         Every rank holds all of it.
#   rows         Each rank holds a contiguous range of rows (a column-parallel linear layer).
#   columns      Each rank holds a contiguous range of columns (a row-parallel linear layer).
#   each_source  Each rank holds a range of rows from every source, as for the fused gate and up projections.
#   vocabulary   Like `rows`, after padding to a multiple of the number of ranks.
Split = Literal["none", "rows", "columns", "each_source", "vocabulary"]


@dataclass(frozen=True)
class HfRows:
    """A range of rows of one Hugging Face tensor."""

    hf_name: str
    start: int
    rows: int


@dataclass(frozen=True)
class Weight:
    """One Megatron weight, before tensor parallelism splits it."""

    name: str  # Megatron's parameter name, relative to the layer or expert if there is one.
    key: str  # The key in a Megatron checkpoint.
    sources: tuple[HfRows, ...]  # Concatenated in this order.
    columns: int | None  # None for a vector.
    split: Split
    layer: int | None = None
    expert: int | None = None
    stack_index: tuple[int, ...] = ()  # Its place where a checkpoint stacks layers or experts under one key.
    is_frozen: bool = False  # A buffer that is never trained, and stays in float32.
    is_convolution: bool = False  # Hugging Face has an axis of size 1 between its rows and its columns.

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape(sum(source.rows for source in self.sources))

    @property
    def hf_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each Hugging Face tensor that the weight is assembled from."""
        rows = {source.hf_name: source.start + source.rows for source in self.sources}  # The last range ends it.
        return {name: (n, 1, *self.shape[1:]) if self.is_convolution else self._shape(n) for name, n in rows.items()}

    @property
    def dim(self) -> int:
        """The dimension that tensor parallelism splits."""
        return 1 if self.split == "columns" else 0

    def shard(self, rank: int, size: int) -> list[range]:
        """Return the ranges along `dim` that a tensor-parallel rank holds, without the vocabulary's padding."""
        length = self.shape[self.dim]
        if self.split == "none":
            return [range(length)]
        if self.split == "each_source":
            bounds = pairwise(accumulate((source.rows for source in self.sources), initial=0))
            parts = [(start, (stop - start) // size) for start, stop in bounds]
            return [range(start + rank * rows, start + (rank + 1) * rows) for start, rows in parts]
        width = math.ceil(length / size)
        return [range(min(rank * width, length), min((rank + 1) * width, length))]

    def shard_parameters(self, tp: int) -> int:
        """Return the number of parameters on one of `tp` tensor-parallel ranks, with the vocabulary's padding."""
        total, length = math.prod(self.shape), self.shape[self.dim]
        return total if self.split == "none" else total // length * math.ceil(length / tp)

    def sources_of(self, rows: range) -> Iterator[HfRows]:
        """Yield the Hugging Face rows that make up these rows of the weight."""
        at = 0
        for source in self.sources:
            start, stop = max(rows.start, at), min(rows.stop, at + source.rows)
            if start < stop:
                yield HfRows(source.hf_name, source.start + start - at, stop - start)
            at += source.rows

    def _shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.columns is None else (rows, self.columns)


@dataclass(frozen=True)
class LayerWeights:
    """Makes the `Weight`s of one layer from names that are relative to that layer."""

    layer: int
    hidden: int
    is_stacked: bool  # Whether a checkpoint stacks all layers under one key.

    def rows(self, hf_name: str, rows: int, start: int = 0) -> HfRows:
        return HfRows(f"model.layers.{self.layer}.{hf_name}", start, rows)

    def weight(
        self,
        name: str,
        sources: list[HfRows],
        columns: int | None = None,
        split: Split = "none",
        key: str | None = None,
        expert: int | None = None,
    ) -> Weight:
        """Return a weight of this layer. `key` is its name in a checkpoint, where that differs from `name`."""
        prefix = "decoder.layers." if self.is_stacked else f"decoder.layers.{self.layer}."
        stack_index = ((self.layer,) if self.is_stacked else ()) + (() if expert is None else (expert,))
        return Weight(name, prefix + (key or name), tuple(sources), columns, split, self.layer, expert, stack_index)
