"""The router of a mixture of experts: it chooses each token's experts, or replays the sampler's choice."""

from typing import Any

import torch
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from megarl.models.blocks.mlp import MixtureOfExperts
from megarl.models.tree_params import TreeParams


class Router(TopKRouter):
    """Megatron's router, with the choice of experts made as transformers makes it.

    Megatron ranks groups of experts by another rule. Its own replay keeps the routes of all models in one global queue,
    whereas these come with the micro-batch.
    """

    def __init__(self, block: MixtureOfExperts, layer: int, **options: Any) -> None:
        super().__init__(**options)
        self._block, self._layer = block, layer
        if block.sigmoid:
            self.register_buffer("selection_bias", torch.zeros(block.count))  # A buffer, so it is never trained.

    def routing(self, logits: Tensor, *, packed_seq_params: TreeParams, **_: Any) -> tuple[Tensor, Tensor]:
        """Return each expert's weight in each token's output, and whether it is chosen, both [tokens, experts]."""
        block, logits = self._block, logits.flatten(0, 1)
        chosen = self._choose(logits.detach())
        if routes := packed_seq_params.routes:
            own, chosen = chosen, routes.experts[self._layer].long()
            differs = (own.sort().values != chosen.sort().values).any(-1)
            routes.counts.add_(torch.stack([(routes.rows * differs).sum(), routes.rows.sum()]))
        weights, is_chosen = topk_routing_with_score_function(
            logits,
            block.per_token,
            use_pre_softmax=not block.normalize,
            scaling_factor=block.sigmoid and block.sigmoid.scale,
            score_function="sigmoid" if block.sigmoid else "softmax",
            precomputed_indices=chosen,
        )
        return weights, is_chosen

    def _choose(self, logits: Tensor) -> Tensor:
        """Return the experts with the best scores, [tokens, experts per token]."""
        block, scores = self._block, logits
        if block.sigmoid:
            scores = logits.sigmoid() + self.selection_bias
            if block.sigmoid.groups > 1:
                grouped = scores.unflatten(1, (block.sigmoid.groups, -1))
                best = grouped.topk(2).values.sum(-1).topk(block.sigmoid.groups_per_token).indices
                penalty = grouped.new_full(grouped.shape[:2], -torch.inf).scatter_(1, best, 0)
                scores = (grouped + penalty[..., None]).flatten(1)
        return scores.topk(block.per_token).indices
