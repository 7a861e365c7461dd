"""Rotary position embeddings (RoPE), computed from each token's own position.

Megatron's RoPE counts positions along the packed sequence, whereas positions in a prefix tree restart and branch.
"""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from megarl.models.architecture import Architecture, RotaryEmbedding
from megarl.platform.device import to_device


@dataclass(frozen=True)
class Rotation:
    """RoPE for a micro-batch's tokens, in plain torch."""

    cos: Tensor  # [tokens, 1, rotary dim]
    signed_sin: Tensor  # [tokens, 1, rotary dim]; the first half is negated.

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotate [tokens, heads, head_dim]. Any channels after the rotary ones stay as they are."""
        if (rest := heads.shape[-1] - self.cos.shape[-1]) > 0:
            rotary, plain = heads.split_with_sizes([self.cos.shape[-1], rest], -1)
            return torch.cat([self(rotary), plain], -1)
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, -1), self.signed_sin)


@dataclass(frozen=True)
class FusedRotation:
    """RoPE for a micro-batch's tokens, on Transformer Engine's kernel."""

    angles: Tensor  # [tokens, 1, 1, rotary dim]

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotate [tokens, heads, head_dim], as one sequence whose table of angles has a row for each token."""
        from megatron.core.extensions.transformer_engine import fused_apply_rotary_pos_emb

        rotated: Tensor = fused_apply_rotary_pos_emb(heads[:, None], self.angles)
        return rotated[:, 0]


def rotation(model: Architecture, positions: Tensor, dtype: torch.dtype, fused: bool) -> Rotation | FusedRotation:
    """Return the rotation of tokens at `positions`, [tokens]. `fused` allows Transformer Engine's kernel."""
    frequencies, scale = _frequencies_and_scale(model.rotary, positions.device)
    angles = (positions[:, None].float() * frequencies)[:, None]
    if fused and scale == 1:  # The kernel takes only angles, so it cannot apply YaRN's scale.
        return FusedRotation(torch.cat([angles, angles], -1)[:, None])
    cos, sin = angles.cos().mul_(scale).to(dtype), angles.sin().mul_(scale).to(dtype)
    return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))


@cache
def _frequencies_and_scale(rotary: RotaryEmbedding, device: torch.device) -> tuple[Tensor, float]:
    """Return the inverse frequencies, [dim / 2], and the factor on the cosines and sines."""
    if rotary.rope_type == "default":  # transformers has shared functions only for the scaled types.
        frequencies, scale = 1.0 / rotary.theta ** (torch.arange(0, rotary.dim, 2).float() / rotary.dim), 1.0
    else:
        from transformers import PreTrainedConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        parameters = {"rope_type": rotary.rope_type, "rope_theta": rotary.theta, **dict(rotary.scaling)}
        config = PreTrainedConfig()
        config.update(
            {
                "rope_parameters": parameters,
                "head_dim": rotary.dim,
                # The functions read these only as fallbacks for the values above.
                "hidden_size": rotary.dim,
                "num_attention_heads": 1,
                "max_position_embeddings": parameters["original_max_position_embeddings"],
            }
        )
        frequencies, scale = ROPE_INIT_FUNCTIONS[rotary.rope_type](config)
    return to_device(frequencies.numpy(), device), scale
