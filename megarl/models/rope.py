"""Rotary position embeddings, from each token's own position.

Megatron's table counts positions along the packed sequence, and a tree's positions restart and branch.
"""

import math
from functools import cache

import torch
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.platform.device import to_device


def rotation(model: Architecture, positions: Tensor, dtype: torch.dtype, fused: bool) -> tuple[Tensor, ...]:
    """Cosines and signed sines, [tokens, 1, head_dim], for `rotate`; or the angles, for Transformer Engine's kernel."""
    angles = (positions[:, None].float() * _frequencies(model, positions.device))[:, None]
    if fused:
        return (torch.cat([angles, angles], -1)[:, None],)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), sin)


@cache
def _frequencies(model: Architecture, device: torch.device) -> Tensor:
    frequencies: Tensor = 1.0 / model.rope_base ** (torch.arange(0, model.head_dim, 2).float() / model.head_dim)
    scaling = model.rope_scaling
    if scaling is None:
        return to_device(frequencies.numpy(), device)
    # Llama 3 slows the long waves, keeps the short ones, and blends those between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return to_device(((1 - kept) * frequencies / scaling.factor + kept * frequencies).numpy(), device)
