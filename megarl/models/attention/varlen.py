"""Prefix-tree attention on a GPU: variable-length FlashAttention, with each query run as a sequence.

A run's queries are the end of its keys, so the kernel's causal mask must be aligned with the bottom right corner.
Long shared prefixes are left out of the runs. Further calls attend to each of them once, without a mask, and the
results are merged by their log-sum-exp. Given the merged ones, a call's backward pass returns its share of the
gradients. A call's inputs are gathered, and gathered again for the backward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.core.records import Ints
from megarl.models.attention.shared_keys import split_shared
from megarl.models.attention.tree import QueryRun
from megarl.models.blocks.self_attention import KEY_COPIES_PER_QUERY
from megarl.platform.device import to_device

Index = slice | Tensor  # A slice, which copies nothing, where the tokens lie in a row.


@dataclass(frozen=True)
class KernelCall:
    """Sequences of queries and of their keys, as the arguments of a variable-length kernel."""

    queries: Index
    keys: Index
    query_bounds: Tensor  # [sequences + 1]: FlashAttention's `cu_seqlens_q`.
    key_bounds: Tensor  # [sequences + 1]: its `cu_seqlens_k`.
    max_queries: int
    max_keys: int
    is_causal: bool


@dataclass(frozen=True)
class VarlenPlan:
    """The kernel calls of a micro-batch."""

    own: KernelCall  # Every query, with the keys that are left to its run.
    shared: list[KernelCall]  # One for each level of shared prefixes.


def plan_runs(
    runs: Sequence[QueryRun], device: torch.device, copies_per_query: int = KEY_COPIES_PER_QUERY
) -> VarlenPlan:
    """Return the kernel calls for `runs`, which must cover the rank's queries in order."""
    shared, rest = split_shared(runs, copies_per_query=copies_per_query)
    own = [(slice(run.start, run.start + run.length), run.keys) for run in rest]
    levels = groupby(sorted(shared, key=attrgetter("level", "queries.start")), attrgetter("level"))
    calls = [_make_call([(part.queries, part.keys) for part in level], device, False) for _, level in levels]
    return VarlenPlan(_make_call(own, device, True), calls)


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan) -> Tensor:
    """Return the attention output, shaped like `query`.

    Each input is [tokens, heads, head_dim]. Keys and values may have fewer heads and more tokens than the queries.
    """
    output: Tensor = _VarlenAttention.apply(query, key, value, plan)
    return output


def kernel_forward(query: Tensor, key: Tensor, value: Tensor, call: KernelCall) -> tuple[Tensor, ...]:
    """Return FlashAttention's output, its log-sum-exp as [heads, queries], and its unused random state.

    `query` and the output are [queries, heads, head_dim]. `key` and `value` are [gathered keys, kv_heads, head_dim].
    This calls the operator behind torch's `varlen_attn`, because that function would save the gathered copies.
    """
    arguments = call.query_bounds, call.key_bounds, call.max_queries, call.max_keys, 0.0, call.is_causal, False
    return tuple(torch.ops.aten._flash_attention_forward(query, key, value, *arguments)[:4])


def kernel_backward(
    grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], call: KernelCall
) -> Sequence[Tensor]:
    """Return the gradients of the query, key and value in `inputs`. `results` are shaped like `kernel_forward`'s.

    `grad` is the output's gradient, [queries, heads, head_dim]. The inputs have the shapes that `kernel_forward` takes,
    and each gradient is shaped like its input.
    """
    output, lse, *rng_state = results
    arguments = call.query_bounds, call.key_bounds, call.max_queries, call.max_keys, 0.0, call.is_causal
    return tuple(torch.ops.aten._flash_attention_backward(grad, *inputs, output, lse, *arguments, *rng_state))


def _make_call(sequences: list[tuple[slice, Ints]], device: torch.device, is_causal: bool) -> KernelCall:
    queries, keys = [np.r_[span] for span, _ in sequences], [own for _, own in sequences]
    lengths = np.array([[len(own) for own in side] for side in (queries, keys)])
    query_bounds, key_bounds = (to_device(np.r_[0, side.cumsum()].astype(np.int32), device) for side in lengths)
    indices = _index(np.concatenate(queries), device), _index(np.concatenate(keys), device)
    return KernelCall(*indices, query_bounds, key_bounds, int(lengths[0].max()), int(lengths[1].max()), is_causal)


def _index(tokens: Ints, device: torch.device) -> Index:
    return slice(int(tokens[0]), int(tokens[-1]) + 1) if (np.diff(tokens) == 1).all() else to_device(tokens, device)


def _take(tensor: Tensor, index: Index) -> Tensor:
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)


def _add(total: Tensor, index: Index, part: Tensor) -> None:
    if isinstance(index, slice):
        total[index].add_(part)
    else:
        total.index_add_(0, index, part.to(total.dtype))


def _gather(call: KernelCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _take(query, call.queries), _take(key, call.keys), _take(value, call.keys)


def _merge(output: Tensor, lse: Tensor, queries: Index, part: Tensor, part_lse: Tensor) -> None:
    """Add the attention of some queries over further keys to `output`. Both log-sum-exps are [queries, heads]."""
    earlier_lse = _take(lse, queries)
    share = (part_lse - earlier_lse).sigmoid_().to(output.dtype)
    output[queries] = torch.lerp(_take(output, queries), part, share[..., None], out=part)
    lse[queries] = torch.logaddexp(earlier_lse, part_lse)


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan) -> Tensor:
        output, lse, *rng_state = kernel_forward(*_gather(plan.own, query, key, value), plan.own)
        for call in plan.shared:
            part, part_lse, *_ = kernel_forward(*_gather(call, query, key, value), call)
            _merge(output, lse.T, call.queries, part, part_lse.T)
            del part  # It would otherwise stay through the next call.
        ctx.save_for_backward(query, key, value, output, lse, *rng_state)
        ctx.plan = plan
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, *rng_state = ctx.saved_tensors
        own, shared = ctx.plan.own, ctx.plan.shared

        def gradients(call: KernelCall) -> Sequence[Tensor]:
            grad, own_output = (_take(tensor, call.queries).contiguous() for tensor in (output_grad, output))
            results = own_output, _take(lse.T, call.queries).T.contiguous(), *rng_state
            return kernel_backward(grad, _gather(call, query, key, value), results, call)

        query_total, *grads = gradients(own)
        if not shared and isinstance(own.keys, slice) and len(grads[0]) == len(key):
            return query_total, *grads, None
        # Many rows may share a key, and bfloat16 is too coarse for that sum.
        totals = [key.new_zeros(x.shape, dtype=lse.dtype) for x in (key, value)]
        for call in (own, *shared):
            if call is not own:
                query_grad, *grads = gradients(call)
                _add(query_total, call.queries, query_grad)
                del query_grad
            for total in totals:
                _add(total, call.keys, grads.pop(0))  # Each is freed at once.
        return query_total, totals.pop(0).to(key.dtype), totals.pop(0).to(value.dtype), None
