"""Cutting a run of a shard's elements into rectangles of the whole weight."""

import math
from itertools import combinations

import pytest
import torch

from megarl.checkpoint import slices
from megarl.checkpoint.weights import load_shard
from megarl.models.weight_map import HfRows, Weight


class Numbered:
    """A reader of a weight whose elements count from 1, so that only padding is 0."""

    def __init__(self, weight):
        self.whole = torch.arange(1, math.prod(weight.shape) + 1).view(weight.shape)

    def read(self, weight, part):
        return self.whole.narrow(weight.dim, part.start, len(part))


@pytest.mark.parametrize(
    ("split", "rows", "columns"),
    [
        ("none", [5], 3),
        ("rows", [8], None),
        ("rows", [8], 3),
        ("columns", [5], 8),
        ("each_source", [8, 8], 3),
        ("vocabulary", [5], 3),
    ],
)
@pytest.mark.parametrize("tp", [1, 4])
def test_every_run_of_every_shard_is_cut_into_its_own_elements(split, rows, columns, tp, monkeypatch):
    monkeypatch.setattr(slices, "MAX_ELEMENTS", 8)
    weight = Weight("name", "key", tuple(HfRows("source", 0, count) for count in rows), columns, split)
    reader, shape = Numbered(weight), list(weight.shape)
    if split != "none":
        shape[weight.dim] = math.ceil(shape[weight.dim] / tp)
    for rank in range(tp):
        load_shard(reader, weight, shard := torch.empty(shape, dtype=torch.long), rank, tp)
        flat = shard.flatten().tolist()
        for start, stop in combinations(range(len(flat) + 1), 2):
            found = []
            for at, part in slices.cut_into_slices(weight, rank, tp, range(start, stop)):
                values = reader.whole[tuple(slice(axis.start, axis.stop) for axis in part.ranges)].flatten().tolist()
                assert values == flat[at : at + part.elements] and 0 < part.elements <= 8
                found += values
            assert found == [value for value in flat[start:stop] if value]
