"""Comparing tree attention on FlashAttention with the same on masked SDPA."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarl.core.errors import RunError
from megarl.models.architecture import Architecture
from megarl.models.attention.tree import QueryRun, plan_blocks, tree_attention
from megarl.models.attention.varlen import plan_runs, varlen_attention
from megarl.models.blocks.self_attention import SelfAttention

_UNSHARED = [QueryRun(0, 200, np.r_[:200]), QueryRun(200, 25, np.r_[200:225])]  # Its keys stay strided views.
# Two levels of shared prefixes, the first with two sequences, and at the end a prefix that is short enough to copy.
_SHARED = [
    QueryRun(0, 200, np.r_[:200]),
    QueryRun(200, 12, np.r_[:150, 200:212]),
    QueryRun(212, 1, np.r_[:90, 212]),
    QueryRun(213, 100, np.r_[213:313]),
    QueryRun(313, 20, np.r_[213:283, 313:333]),
    QueryRun(333, 60, np.r_[333:393]),
    QueryRun(393, 40, np.r_[333:363, 393:433]),
]
# The shared prefix has a single query, for which FlashAttention takes a path of its own with grouped heads.
_ONE_QUERY = [QueryRun(0, 200, np.r_[:200]), QueryRun(200, 1, np.r_[:150, 200])]
_CASES = _SHARED, _UNSHARED, _ONE_QUERY


def check_varlen_attention(model: Architecture, device: torch.device) -> float:
    """Compare the kernel with masked SDPA, and return the largest relative error. Raise RunError if it is too large.

    torch promises neither the mask's alignment nor the log-sum-exp's layout, and either could be wrong silently.
    """
    shapes = model.softmax_cores
    errors = [_relative_error(attention, runs, device) for attention in shapes for runs in _CASES]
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

    ours = results(varlen_attention, plan_runs(runs, device), torch.bfloat16)
    theirs = results(tree_attention, plan_blocks(runs, device), torch.float32)
    pairs = zip(ours, theirs, strict=True)
    return torch.stack([(found - expected).norm() / expected.norm() for found, expected in pairs]).max()
