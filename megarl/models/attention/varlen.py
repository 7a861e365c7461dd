"""Tree attention on a GPU: one variable-length kernel call over each run's gathered keys and values.

A run's queries are the end of its path, so the kernel's causal mask must be aligned with the bottom right.
The gathered copies are large, so the backward pass gathers again.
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
from megarl.platform.device import to_device


@dataclass(frozen=True)
class Runs:
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    keys: Tensor | None  # None where nothing is shared, and the keys are already in place.


def plan_runs(runs: Sequence[QueryRun], key_count: int, device: torch.device) -> Runs:
    """The runs cover the rank's queries, in order."""
    lengths = np.array([(run.length, len(run.keys)) for run in runs])
    bounds = np.concatenate([[[0, 0]], lengths.cumsum(0)]).astype(np.int32)
    keys = np.concatenate([run.keys for run in runs])
    return Runs(
        to_device(bounds[:, 0].copy(), device),
        to_device(bounds[:, 1].copy(), device),
        int(lengths[:, 0].max()),
        int(lengths[:, 1].max()),
        None if np.array_equal(keys, np.arange(key_count)) else to_device(keys, device),
    )


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> Tensor:
    """Each tensor is [tokens, heads, head_dim]. Keys and values may have fewer heads, and more tokens."""
    output: Tensor = _VarlenAttention.apply(query, key, value, runs)
    return output


def kernel_forward(query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> tuple[Tensor, ...]:
    """The operator behind torch's `varlen_attn`, which would keep the gathered copies. The output comes first."""
    arguments = runs.query_bounds, runs.key_bounds, runs.most_queries, runs.most_keys, 0.0, True, False
    return tuple(torch.ops.aten._flash_attention_forward(query, key, value, *arguments)[:4])


def kernel_backward(grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], runs: Runs) -> Sequence[Tensor]:
    output, log_sums, *random_state = results
    arguments = runs.query_bounds, runs.key_bounds, runs.most_queries, runs.most_keys, 0.0, True
    return tuple(torch.ops.aten._flash_attention_backward(grad, *inputs, output, log_sums, *arguments, *random_state))


def check_varlen_attention(model: Architecture, device: torch.device) -> float:
    """Return the largest relative error. torch does not promise the alignment, and a top-left mask would be silent."""
    shared = [QueryRun(0, 200, np.r_[:200]), QueryRun(200, 24, np.r_[:150, 200:224]), QueryRun(224, 1, np.r_[:9, 224])]
    unshared = [QueryRun(0, 200, np.r_[:200]), QueryRun(200, 25, np.r_[200:225])]  # Its keys stay strided views.
    error = torch.stack([_relative_error(model, runs, device) for runs in (shared, unshared)]).max().item()
    if not error < 0.02:
        raise RunError(f"it is {error:.0%} off SDPA on this GPU")
    return error


def _relative_error(model: Architecture, runs: list[QueryRun], device: torch.device) -> Tensor:
    """Of the output and each gradient in bfloat16, against masked SDPA in float32."""
    tokens, generator = runs[-1].start + runs[-1].length, torch.Generator().manual_seed(0)
    shapes = [(tokens, *heads, model.head_dim) for heads in ([model.heads], [2, model.kv_heads], [model.heads])]
    query, both, grad = (torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes)

    def results(attend: Any, plan: Any, dtype: torch.dtype) -> tuple[Tensor, ...]:
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (query.detach(), *both.unbind(1))]
        output = attend(*inputs, plan)
        return output, *torch.autograd.grad(output, inputs, grad.to(dtype))

    ours = results(varlen_attention, plan_runs(runs, tokens, device), torch.bfloat16)
    theirs = results(tree_attention, plan_blocks(runs, device), torch.float32)
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max()


def _gather(tensor: Tensor, runs: Runs) -> Tensor:
    return tensor if runs.keys is None else tensor.index_select(0, runs.keys)


def _scatter(grad: Tensor, like: Tensor, runs: Runs) -> Tensor:
    """A shared key collects from every row below it, which bfloat16 could not add up."""
    if runs.keys is None:
        return grad
    total = like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))
    return total.index_add_(0, runs.keys, grad.to(total.dtype)).to(like.dtype)


class _VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, runs: Runs) -> Tensor:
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
