"""A stand-in for fla's gated delta rule, which allocates and saves tensors of the sizes that its source does."""

import math
from typing import Any

import torch
from torch import Tensor

from megarl.models.blocks.gated_delta_net import CHUNK


def _chunk_states(key: Tensor, value: Tensor, lengths: list[int]) -> Tensor:
    chunks = sum(math.ceil(length / CHUNK) for length in lengths)
    return value.new_empty(chunks, value.shape[1], key.shape[2], value.shape[2])


def _by_value_head(key: Tensor, value: Tensor) -> Tensor:
    return value.new_empty(*value.shape[:2], key.shape[2])


class FakeDeltaRule(torch.autograd.Function):
    """Follows `ChunkGatedDeltaRuleFunction` of fla 0.6.2, with its default recomputation."""

    @staticmethod
    def forward(ctx: Any, level: Any, first: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, decay, rate = (tensor.contiguous() for tensor in inputs)
        query, key, decay = map(torch.empty_like, (query, key, decay))  # Normalized, and summed within each chunk.
        inverse = value.new_empty(*value.shape[:2], CHUNK)
        _temporary = _chunk_states(key, value, level.lengths), _by_value_head(key, value), value.clone(), value.clone()
        last = decay.new_empty(len(level.lengths), value.shape[1], key.shape[2], value.shape[2])
        ctx.save_for_backward(query, key, value, decay, rate, inverse, first)
        ctx.lengths = level.lengths
        return torch.empty_like(value), last

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, _inverse, first = ctx.saved_tensors
        _, key, value, *_ = inputs
        # The chunks' states and their gradients, what the forward pass wrote, and the gradients for each value head.
        _temporary = [_chunk_states(key, value, ctx.lengths) for _ in range(2)]
        _temporary += [_by_value_head(key, value) for _ in range(5)] + [value.clone() for _ in range(3)]
        return None, None if first is None else torch.empty_like(first), *map(torch.empty_like, inputs)
