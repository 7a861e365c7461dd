"""Importance weights for samples from a policy other than the trainer's, such as a stale or an FP8 one.

The clip stays centered on the trainer's own pre-update log-probs, which makes this the decoupled PPO objective.
"""

import math

import torch
from torch import Tensor

from megarl.config.schema import Correction


@torch.no_grad()
def importance_weights(
    old: Tensor, sampled: Tensor, mask: Tensor, kind: Correction, cap: float
) -> tuple[Tensor, Tensor]:
    """Return each token's weight, and whether the cap truncated or masked it. All tensors are [rows, positions].

    `old` holds the trainer's log-probs from before the update, and `sampled` the engine's.
    """
    log_ratio, bound = (old - sampled).where(mask, 0), math.log(cap)
    if kind.startswith("sequence"):
        log_ratio = log_ratio.sum(-1, keepdim=True).expand_as(old)
    weights = log_ratio.clamp(max=bound).exp()
    if kind.endswith("truncate"):
        return weights, log_ratio > bound
    is_outside = log_ratio.abs() > bound
    return weights * ~is_outside, is_outside
