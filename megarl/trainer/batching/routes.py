"""Laying the sampler's routes out like a micro-batch's tokens, for routing replay."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from megatron.core import parallel_state
from torch import Tensor

from megarl.core.records import Ints, Row
from megarl.models.megatron_model import Model
from megarl.models.tree_params import ReplayedRoutes
from megarl.platform.device import to_device
from megarl.trainer.batching.tree import Tree


@dataclass(frozen=True)
class PackedRoutes:
    """`ReplayedRoutes` in host memory."""

    layers: list[int]
    experts: Ints  # [layers, tokens, experts per token]
    rows: Ints

    def upload(self, counts: Tensor) -> ReplayedRoutes:
        """Copy the routes to the device of `counts`, which the routers will add to."""
        experts, rows = (to_device(array, counts.device) for array in (self.experts, self.rows))
        return ReplayedRoutes(dict(zip(self.layers, experts, strict=True)), rows, counts)


def pack_routes(rows: Sequence[Row], tree: Tree, local: Ints, model: Model) -> PackedRoutes:
    """Return the routes that this rank's routers need. `local` is this context-parallel rank's offsets in the tree."""
    architecture, layout = model.architecture, model.layout
    assert architecture.experts
    own = {layer.layer_number - 1 for chunk in model.chunks for layer in chunk.decoder.layers}
    layers = {layer: column for column, layer in enumerate(architecture.expert_layers) if layer in own}
    per_token, columns = architecture.experts.per_token, list(layers.values())
    # Padding needs routes too, and any different experts will do.
    experts = np.tile(np.arange(per_token, dtype=np.int16), (len(tree.tokens), len(layers), 1))
    sharers = np.zeros(len(tree.tokens), np.int64)
    for row, path in zip(rows, tree.paths, strict=True):
        assert row.routes is not None
        known = np.count_nonzero(sharers[path])  # Rows that share a token have the same routes for it.
        experts[path[known:]] = row.routes[known:, columns]
        sharers[path] += 1
    if layout.sequence_parallel:
        local = np.split(local, layout.tp)[parallel_state.get_tensor_model_parallel_rank()]
    return PackedRoutes(list(layers), experts[local].transpose(1, 0, 2).copy(), sharers[local])
