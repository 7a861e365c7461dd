"""Cutting a run of a tensor-parallel shard's elements into rectangles of the whole weight. Imports no torch.

Megatron's distributed optimizer gives each replica a range of a flat buffer, which can start and end in the middle of a
row. Stored as rectangles of the whole weight, that state no longer depends on the layout.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from megarl.models.weight_map import Weight

MAX_ELEMENTS = 2**24  # Of one slice. This bounds the memory that reading or writing it takes.


@dataclass(frozen=True)
class Slice:
    """A rectangle of a weight, or of a tensor of the optimizer's state that has the weight's shape."""

    weight: Weight
    ranges: tuple[range, ...]  # One for each dimension of the whole weight.
    prefix: str = ""  # What precedes the weight's key in a checkpoint. It is empty for the weight itself.

    @property
    def key(self) -> str:
        return self.prefix + self.weight.key

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


def state_prefix(name: str) -> str:
    """Return the prefix of the keys under which Megatron stores `exp_avg`, `exp_avg_sq` or the master `param`."""
    return f"optimizer.state.{name}."


def cut_into_slices(weight: Weight, rank: int, tp: int, elements: range) -> Iterator[tuple[int, Slice]]:
    """Yield the slices that make up `elements` of a tensor-parallel rank's flattened shard, each with its start there.

    A slice is a part of one row, or several of the shard's rows. The vocabulary's padding is left out.
    """
    shape, offset = weight.shape, 0
    for part in weight.shard(rank, tp):
        rows, columns = (range(shape[0]), part) if weight.dim == 1 else (part, range(weight.columns or 1))
        at, stop = max(elements.start - offset, 0), min(elements.stop - offset, len(rows) * len(columns))
        while at < stop:
            row, column = divmod(at, len(columns))
            width = min(len(columns) - column, stop - at)
            height = max(min(stop - at, MAX_ELEMENTS) // width, 1) if width == len(columns) else 1
            ranges = rows[row : row + height], columns[column : column + width]
            yield offset + at, Slice(weight, ranges[: len(shape)])
            at += height * width
        offset += len(rows) * len(columns)
