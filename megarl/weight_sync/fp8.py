"""Rounding a weight to FP8 in blocks for the servers, to the very values that blockwise training computes with."""

import os

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.models.block_fp8 import BLOCK, FP32_SCALES

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_EXPONENT_BITS = 0x7F800000


def quantize_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return E4M3 values, and for each block the float32 that they are multiplied by.

    The arithmetic is Transformer Engine's, in its order, and follows the same variable.
    """
    rows, columns = weight.shape
    padded = F.pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    scales = (torch.full_like(amax, _LARGEST) / amax).clamp(max=torch.finfo(weight.dtype).max).where(amax > 0, 1.0)
    if os.environ.get(FP32_SCALES, "1") != "1":
        scales = (scales.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    values = (blocks * scales).clamp(-_LARGEST, _LARGEST).reshape(padded.shape)[:rows, :columns]
    return values.to(torch.float8_e4m3fn), scales[:, 0, :, 0].reciprocal()
