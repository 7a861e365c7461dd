"""The weights that each pipeline stage gives to a weight sync or an export, and their order. Imports no torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.models.weight_map import Weight
from megarl.models.weight_table import EMBEDDING, weight_table


@dataclass(frozen=True)
class StageWeights:
    """The weights of one pipeline rank, over all its virtual stages, by the way in which they are gathered."""

    embedding: list[Weight]  # Only on the first stage, even if the last one has a tied copy.
    dense: list[Weight]  # Each is split over the tensor-parallel ranks, or is whole on all of them.
    experts: list[Weight]  # Each is whole on one expert-parallel rank. Neighbours are on different ranks.
    head: list[Weight]  # The output layer, unless it is tied.


def stage_weights(model: Architecture, layout: Layout, stage: int) -> StageWeights:
    """Return the weights of pipeline rank `stage`. Every weight of the model belongs to exactly one stage."""
    layers = {layer for chunk in layout.chunk_layers(stage) for layer in range(chunk.start, chunk.stop)}
    found = StageWeights([], [], [], [])
    for weight in weight_table(model):
        if weight.layer is not None:
            if weight.layer in layers:
                (found.dense if weight.expert is None else found.experts).append(weight)
        elif weight.name == EMBEDDING:
            if stage == 0:
                found.embedding.append(weight)
        elif stage == layout.pp - 1:
            (found.head if weight.split == "vocabulary" else found.dense).append(weight)
    # In this order, any run of experts is spread evenly over the ranks that hold them, which then send at once.
    per_rank = experts_per_rank(model, layout.ep)
    found.experts.sort(key=lambda weight: (weight.layer, weight.name, (weight.expert or 0) % per_rank))
    return found


def experts_per_rank(model: Architecture, ep: int) -> int:
    """Return how many consecutive experts of a layer each of `ep` ranks holds, in Megatron and in SGLang alike."""
    return model.experts.count // ep if model.experts else 1


def cut_by_size(weights: Iterable[Weight], size: Callable[[Weight], int], limit: float) -> list[list[Weight]]:
    """Cut the weights into runs whose sizes add up to at most `limit`. A larger weight gets a run of its own."""
    runs: list[list[Weight]] = []
    total = 0
    for weight in weights:
        own = size(weight)
        if not runs or total + own > limit:
            runs.append([])
            total = 0
        runs[-1].append(weight)
        total += own
    return runs
