"""Prefix-tree attention on a GPU: one variable-length FlashAttention call, with each query run as a sequence.

A run's queries are the end of its path, so the kernel's causal mask must be aligned with the bottom right corner.
Each run's keys and values are gathered. The copies are large, so the backward pass gathers them again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.core.errors import RunError
from megarl.models.architecture import Architecture
from megarl.models.attention.tree import QueryRun, plan_blocks, tree_attention
from megarl.models.blocks.self_attention import SelfAttention
from megarl.platform.device import to_device


@dataclass(frozen=True)
class VarlenPlan:
    """A micro-batch's query runs, as the arguments of a variable-length kernel."""

    query_bounds: Tensor  # [runs + 1]: FlashAttention's `cu_seqlens_q`.
    key_bounds: Tensor  # [runs + 1]: its `cu_seqlens_k`.
    max_queries: int
    max_keys: int
    keys: Tensor | None  # The indices to gather. None if nothing is shared, and the keys are already in order.


def plan_runs(runs: Sequence[QueryRun], key_count: int, device: torch.device) -> VarlenPlan:
    """Return the kernel's arguments for `runs`, which must cover the rank's queries in order."""
    lengths = np.array([(run.length, len(run.keys)) for run in runs])
    bounds = np.concatenate([[[0, 0]], lengths.cumsum(0)]).astype(np.int32)
    keys = np.concatenate([run.keys for run in runs])
    return VarlenPlan(
        to_device(bounds[:, 0].copy(), device),
        to_device(bounds[:, 1].copy(), device),
        int(lengths[:, 0].max()),
        int(lengths[:, 1].max()),
        None if np.array_equal(keys, np.arange(key_count)) else to_device(keys, device),
    )


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, runs: VarlenPlan) -> Tensor:
    """Return the attention output, shaped like `query`.

    Each input is [tokens, heads, head_dim]. Keys and values may have fewer heads and more tokens than the queries.
    """
    output: Tensor = _VarlenAttention.apply(query, key, value, runs)
    return output


def kernel_forward(query: Tensor, key: Tensor, value: Tensor, runs: VarlenPlan) -> tuple[Tensor, ...]:
    """Return FlashAttention's output, followed by what its backward pass needs.

    `query` and the output are [queries, heads, head_dim]. `key` and `value` are [gathered keys, kv_heads, head_dim].
    This calls the operator behind torch's `varlen_attn`, because that function would save the gathered copies.
    """
    arguments = runs.query_bounds, runs.key_bounds, runs.max_queries, runs.max_keys, 0.0, True, False
    return tuple(torch.ops.aten._flash_attention_forward(query, key, value, *arguments)[:4])


def kernel_backward(
    grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], runs: VarlenPlan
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
    shapes = dict.fromkeys(layer.attention for layer in model.layers)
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

    ours = results(varlen_attention, plan_runs(runs, tokens, device), torch.bfloat16)
    theirs = results(tree_attention, plan_blocks(runs, device), torch.float32)
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max()


def _gather(tensor: Tensor, runs: VarlenPlan) -> Tensor:
    return tensor if runs.keys is None else tensor.index_select(0, runs.keys)


def _scatter(grad: Tensor, like: Tensor, runs: VarlenPlan) -> Tensor:
    """Add the gradients of the gathered copies back to their sources, in float32, since many rows may share a key."""
    if runs.keys is None:
        return grad
    total = like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
    return total.index_add_(0, runs.keys, grad.to(total.dtype)).to(like.dtype)


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: VarlenPlan) -> Tensor:
        results = kernel_forward(query, _gather(key, runs), _gather(value, runs), runs)
        ctx.save_for_backward(query, key, value, *results)
        ctx.runs = runs
        return results[0]

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, *results), runs = ctx.saved_tensors, ctx.runs
        inputs = query, _gather(key, runs), _gather(value, runs)
        query_grad, key_grad, value_grad = kernel_backward(output_grad.contiguous(), inputs, results, runs)
        return query_grad, _scatter(key_grad, key, runs), _scatter(value_grad, value, runs), None
