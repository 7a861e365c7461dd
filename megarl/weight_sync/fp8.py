"""Quantizes a weight to block FP8 for the servers, to exactly the values that blockwise FP8 training uses."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.models.block_fp8 import BLOCK, FP32_SCALES

_E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max
_EXPONENT_BITS = 0x7F800000


def quantize_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight's E4M3 values, [rows, columns], and the float32 scale that dequantizes each 128 x 128 block.

    The scales are [ceil(rows / 128), ceil(columns / 128)]. The operations and their order are Transformer Engine's, and
    the same environment variable decides whether scales are rounded down to powers of two.
    """
    rows, columns = weight.shape
    padded = F.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    scales = (torch.full_like(amax, _E4M3_MAX) / amax).clamp(max=torch.finfo(weight.dtype).max).where(amax > 0, 1.0)
    if os.environ.get(FP32_SCALES, "1") != "1":
        scales = (scales.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    values = (blocks * scales).clamp(-_E4M3_MAX, _E4M3_MAX).reshape(padded.shape)[:rows, :columns]
    return values.to(torch.float8_e4m3fn), scales[:, 0, :, 0].reciprocal()
