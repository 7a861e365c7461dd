"""The policy's weights as flat buckets, in the form that the servers hold them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from megarl.checkpoint.hf_files import NamedTensors, buckets
from megarl.core.records import TensorSpec
from megarl.models.block_fp8 import BLOCK
from megarl.weight_sync.fp8 import quantize_blocks

Bucket = tuple[list[TensorSpec], Tensor]


def flat_buckets(tensors: NamedTensors, quantized: frozenset[str], limit: float) -> Iterator[Bucket]:
    """Tensors without data give the same buckets, without data. Nothing is computed on them, which would be slow."""
    for bucket in buckets(_as_sent(tensors, quantized), limit):
        # The widest types go first, so that every tensor starts at a multiple of its own width.
        named = sorted(bucket.items(), key=lambda item: -item[1].itemsize)
        specs = [TensorSpec(name, tuple(t.shape), str(t.dtype).removeprefix("torch.")) for name, t in named]
        yield specs, _joined([tensor for _, tensor in named])


def _as_sent(tensors: NamedTensors, quantized: frozenset[str]) -> NamedTensors:
    for name, tensor in tensors:
        if name in quantized:
            parts = _quantized_shapes(tensor) if tensor.is_meta else quantize_blocks(tensor)
            yield from zip((name, f"{name}_scale_inv"), parts, strict=True)
        else:
            yield name, tensor


def _quantized_shapes(weight: Tensor) -> tuple[Tensor, Tensor]:
    values = torch.empty(weight.shape, dtype=torch.float8_e4m3fn, device="meta")
    return values, torch.empty([math.ceil(side / BLOCK) for side in weight.shape], dtype=torch.float32, device="meta")


def _joined(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_meta:
        return torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device="meta")
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
