"""The RMSNorm of Megatron's local layers, and of the attention modules that megarl builds itself."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class RMSNorm(torch.nn.RMSNorm):
    """An RMSNorm whose gradient Megatron all-reduces under sequence parallelism.

    Without the mark on its weight, the gradient would be silently wrong.
    """

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class ZeroCenteredRMSNorm(RMSNorm):
    """An RMSNorm that scales by 1 + weight, so that weight decay pulls the scale towards 1."""

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, self.normalized_shape, None, self.eps)
        return torch.addcmul(normed, normed, self.weight)  # In bfloat16, 1 + weight would lose the weight's low bits.
