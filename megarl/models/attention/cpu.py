"""Prefix-tree attention on a CPU, which neither copies a shared prefix for each row nor repeats its forward pass.

torch's CPU FlashAttention returns each query's log-sum-exp, so attention over disjoint sets of keys can be merged. Its
backward pass, given the merged output and log-sum-exp, returns one set's share of the gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megarl.core.records import Ints
from megarl.models.attention.shared_keys import split_shared
from megarl.models.attention.tree import QueryRun, SdpaBlock, block_runs, cut_long_runs, gather_block

_SHORTEST_SHARED = 64  # Fewer shared keys are quicker to copy for each run than to attend to in a call of their own.
_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class CpuPlan:
    """The kernel calls of a micro-batch. Each query is in one block, and in any number of shared stretches."""

    blocks: list[SdpaBlock]
    shared: list[tuple[slice, slice | Tensor]]  # Queries, and the keys that all of them see.


def plan_cpu(runs: Sequence[QueryRun], shortest: int = _SHORTEST_SHARED) -> CpuPlan:
    """Return the kernel calls for `runs`, which must cover the rank's queries in order."""
    shared, rest = split_shared(cut_long_runs(runs), shortest)
    return CpuPlan(block_runs(rest, torch.device("cpu")), [(part.queries, _index(part.keys)) for part in shared])


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, plan: CpuPlan) -> Tensor:
    """Return the attention output, shaped like `query`.

    Each input is [tokens, heads, head_dim]. Keys and values may have fewer heads and more tokens than the queries.
    """
    output: Tensor = _CpuAttention.apply(query, key, value, plan)
    return output


def _index(keys: Ints) -> slice | Tensor:
    """Return a slice, which copies nothing, if the keys lie in a row."""
    indices = torch.from_numpy(keys)
    return slice(int(keys[0]), int(keys[-1]) + 1) if bool((indices.diff() == 1).all()) else indices


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """Turn [runs, tokens, heads, ...] into the kernel's [runs, heads, tokens, ...], or back, without a copy."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _mask(block: SdpaBlock, dtype: torch.dtype) -> Tensor:
    is_hidden = torch.arange(block.keys.shape[1]) > block.last_key[:, None, :, None]
    return torch.zeros(is_hidden.shape, dtype=dtype).masked_fill_(is_hidden, -torch.inf)


class _CpuAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: CpuPlan) -> Tensor:
        wide = torch.promote_types(query.dtype, torch.float32)
        output, lse = query.new_empty(query.shape, dtype=wide), query.new_empty(query.shape[:2], dtype=wide)
        for block in plan.blocks:
            inputs = _heads_first(*gather_block(block, query, key, value))
            results = _heads_first(*_FORWARD(*inputs, attn_mask=_mask(block, query.dtype)))
            for total, result in zip((output, lse), results, strict=True):
                total.index_copy_(
                    0, block.real_queries, result.flatten(0, 1).index_select(0, block.real_slots).to(wide)
                )
        for queries, keys in plan.shared:
            inputs = _heads_first(query[None, queries], key[keys][None], value[keys][None])
            part, part_lse = (result[0] for result in _heads_first(*_FORWARD(*inputs)))
            output[queries].lerp_(part.to(wide), (part_lse - lse[queries]).sigmoid_()[..., None])
            lse[queries] = torch.logaddexp(lse[queries], part_lse)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.plan = plan
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        output_grad = output_grad.contiguous()
        # A shared key sums gradients from every row that sees it, and bfloat16 is too coarse for that sum.
        totals = [x.new_zeros(x.shape, dtype=lse.dtype) for x in (query, key, value)]
        for block in ctx.plan.blocks:
            slots = block.queries.flatten()
            grad = output_grad.new_zeros(len(slots), *query.shape[1:])  # A padding slot's stays zero.
            grad.index_copy_(0, block.real_slots, output_grad.index_select(0, block.real_queries))
            own = [
                x.unflatten(0, block.queries.shape) for x in (grad, *(x.index_select(0, slots) for x in (output, lse)))
            ]
            inputs = _heads_first(own[0], *gather_block(block, query, key, value), *own[1:])
            grads = _heads_first(*_BACKWARD(*inputs, 0.0, False, attn_mask=_mask(block, query.dtype)))
            for total, grad, index in zip(totals, grads, (block.queries, block.keys, block.keys), strict=True):
                total.index_add_(0, index.flatten(), grad.flatten(0, 1).to(total.dtype))
        for queries, keys in ctx.plan.shared:
            parts = output_grad[queries], query[queries], key[keys], value[keys], output[queries], lse[queries]
            grads = _heads_first(*_BACKWARD(*_heads_first(*(part[None] for part in parts)), 0.0, False))
            for total, grad, index in zip(totals, grads, (queries, keys, keys), strict=True):
                total[index] += grad[0]
        return *(total.to(query.dtype) for total in totals), None
