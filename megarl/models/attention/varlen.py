"""Prefix-tree attention on a GPU: variable-length FlashAttention, with each query run as a sequence.

A run's queries are the end of its path, so the kernel's causal mask must be aligned with the bottom right corner.
Each run's keys and values are gathered. The copies are large, so a kernel call takes only as many runs as fit a
budget of keys, and the backward pass gathers them again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.core.errors import RunError
from megarl.models.architecture import Architecture
from megarl.models.attention.tree import QueryRun, plan_blocks, tree_attention
from megarl.models.blocks.self_attention import MAX_GATHERED_KEYS, SelfAttention
from megarl.platform.device import to_device


@dataclass(frozen=True)
class KernelCall:
    """Consecutive query runs, as the arguments of a variable-length kernel."""

    queries: slice  # Their place among the rank's queries.
    query_bounds: Tensor  # [runs + 1]: FlashAttention's `cu_seqlens_q`.
    key_bounds: Tensor  # [runs + 1]: its `cu_seqlens_k`.
    max_queries: int
    max_keys: int
    keys: Tensor | None  # The indices to gather. None if nothing is shared, and the keys are already in order.


@dataclass(frozen=True)
class VarlenPlan:
    """The kernel calls that together cover a micro-batch's queries, in order."""

    calls: list[KernelCall]


def plan_runs(
    runs: Sequence[QueryRun], key_count: int, device: torch.device, budget: int = MAX_GATHERED_KEYS
) -> VarlenPlan:
    """Return the kernel calls for `runs`, which must cover the rank's queries in order.

    A call gathers at most `budget` keys, unless one run alone has more.
    """
    if np.array_equal(np.concatenate([run.keys for run in runs]), np.arange(key_count)):
        return VarlenPlan([_make_call(runs, device, gathers=False)])
    return VarlenPlan([_make_call(part, device, gathers=True) for part in _within_budget(runs, budget)])


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan) -> Tensor:
    """Return the attention output, shaped like `query`.

    Each input is [tokens, heads, head_dim]. Keys and values may have fewer heads and more tokens than the queries.
    """
    output: Tensor = _VarlenAttention.apply(query, key, value, plan)
    return output


def kernel_forward(query: Tensor, key: Tensor, value: Tensor, runs: KernelCall) -> tuple[Tensor, ...]:
    """Return FlashAttention's output, followed by what its backward pass needs.

    `query` and the output are [queries, heads, head_dim]. `key` and `value` are [gathered keys, kv_heads, head_dim].
    This calls the operator behind torch's `varlen_attn`, because that function would save the gathered copies.
    """
    arguments = runs.query_bounds, runs.key_bounds, runs.max_queries, runs.max_keys, 0.0, True, False
    return tuple(torch.ops.aten._flash_attention_forward(query, key, value, *arguments)[:4])


def kernel_backward(
    grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], runs: KernelCall
) -> Sequence[Tensor]:
    """Return the gradients of the query, key and value in `inputs`. `results` is what `kernel_forward` returned.

    `grad` is the output's gradient, [queries, heads, head_dim]. The inputs have the shapes that `kernel_forward` takes,
    and each gradient is shaped like its input.
    """
    output, lse, *rng_state = results
    arguments = runs.query_bounds, runs.key_bounds, runs.max_queries, runs.max_keys, 0.0, True
    return tuple(torch.ops.aten._flash_attention_backward(grad, *inputs, output, lse, *arguments, *rng_state))


def check_varlen_attention(model: Architecture, device: torch.device) -> float:
    """Compare the kernel with masked SDPA, and return the largest relative error. Raise RunError if it is too large.

    torch does not promise the mask's alignment, and a top-left mask would give wrong results without an error.
    """
    shared = [QueryRun(0, 200, np.r_[:200]), QueryRun(200, 24, np.r_[:150, 200:224]), QueryRun(224, 1, np.r_[:9, 224])]
    unshared = [QueryRun(0, 200, np.r_[:200]), QueryRun(200, 25, np.r_[200:225])]  # Its keys stay strided views.
    shapes = model.softmax_cores
    errors = [_relative_error(attention, runs, device) for attention in shapes for runs in (shared, unshared)]
    error = torch.stack(errors).max().item()
    if not error < 0.02:
        raise RunError(f"it is {error:.0%} off SDPA on this GPU")
    return error


def _relative_error(attention: SelfAttention, runs: list[QueryRun], device: torch.device) -> Tensor:
    """Return the largest error of the output and the gradients in bfloat16, against masked SDPA in float32."""
    tokens, generator = runs[-1].start + runs[-1].length, torch.Generator().manual_seed(0)
    head_axes = [attention.heads], [2, attention.kv_heads], [attention.heads]
    shapes = [(tokens, *heads, attention.head_dim) for heads in head_axes]
    query, key_value, grad = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes)

    def results(attend: Any, plan: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (query.detach(), *key_value.unbind(1))]
        output = attend(*inputs, plan)
        return output, *torch.autograd.grad(output, inputs, grad.to(dtype))

    # With this budget, the shared runs take two calls.
    ours = results(varlen_attention, plan_runs(runs, tokens, device, budget=200), torch.bfloat16)
    theirs = results(tree_attention, plan_blocks(runs, device), torch.float32)
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max()


def _within_budget(runs: Sequence[QueryRun], budget: int) -> Iterator[Sequence[QueryRun]]:
    start = keys = 0
    for number, run in enumerate(runs):
        if keys and keys + len(run.keys) > budget:
            yield runs[start:number]
            start, keys = number, 0
        keys += len(run.keys)
    yield runs[start:]


def _make_call(runs: Sequence[QueryRun], device: torch.device, gathers: bool) -> KernelCall:
    lengths = np.array([(run.length, len(run.keys)) for run in runs])
    bounds = np.concatenate([[[0, 0]], lengths.cumsum(0)]).astype(np.int32)
    return KernelCall(
        slice(runs[0].start, runs[-1].start + runs[-1].length),
        to_device(bounds[:, 0].copy(), device),
        to_device(bounds[:, 1].copy(), device),
        int(lengths[:, 0].max()),
        int(lengths[:, 1].max()),
        to_device(np.concatenate([run.keys for run in runs]), device) if gathers else None,
    )


def _gather(call: KernelCall, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if call.keys is None:
        return query, key, value
    return query[call.queries], key.index_select(0, call.keys), value.index_select(0, call.keys)


def _scatter(total: Tensor | None, grad: Tensor, like: Tensor, call: KernelCall) -> Tensor:
    """Add the gradients of the gathered copies to their sources' total, in float32, since many rows may share a key."""
    if call.keys is None:
        return grad
    if total is None:
        total = like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
    return total.index_add_(0, call.keys, grad.to(total.dtype))


def _join(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: VarlenPlan) -> Tensor:
        results = [kernel_forward(*_gather(call, query, key, value), call) for call in plan.calls]
        output = _join([result[0] for result in results])
        ctx.save_for_backward(query, key, value, output, *(state for result in results for state in result[1:]))
        ctx.calls = plan.calls
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, *states = ctx.saved_tensors
        size, query_grads = len(states) // len(ctx.calls), []
        key_total: Any = None
        value_total: Any = None
        for number, call in enumerate(ctx.calls):
            results = output[call.queries], *states[number * size : (number + 1) * size]
            query_grad, key_grad, value_grad = kernel_backward(
                output_grad[call.queries].contiguous(), _gather(call, query, key, value), results, call
            )
            query_grads.append(query_grad)
            key_total = _scatter(key_total, key_grad, key, call)
            value_total = _scatter(value_total, value_grad, value, call)
            del key_grad, value_grad  # They would otherwise stay through the next call.
        key_total = key_total.to(key.dtype)
        return _join(query_grads), key_total, value_total.to(value.dtype), None
