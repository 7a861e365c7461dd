"""Packs the policy's weights into flat buckets, in the dtypes that the servers hold them in."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megarl.checkpoint.hf_files import NamedTensors, buckets
from megarl.core.records import TensorSpec
from megarl.models.block_fp8 import BLOCK
from megarl.weight_sync.fp8 import quantize_blocks


class Bucket(NamedTuple):
    """Several weights that are sent as one buffer."""

    specs: list[TensorSpec]
    flat: Tensor  # [bytes], uint8: the tensors end to end, in the order of `specs`.


def flat_buckets(tensors: NamedTensors, quantized: frozenset[str], limit: float) -> Iterator[Bucket]:
    """Yield buckets of at most `limit` bytes, or of one larger tensor. The weights named in `quantized` become FP8.

    Meta tensors give the same buckets without data, so every rank of a stage cuts them alike. No operator is run on
    them, since that is slow for thousands of experts.
    """
    for bucket in buckets(_with_quantized(tensors, quantized), limit):
        # The widest dtypes go first, so that every tensor starts at a multiple of its own element size.
        named = sorted(bucket.items(), key=lambda item: -item[1].itemsize)
        specs = [TensorSpec(name, tuple(t.shape), str(t.dtype).removeprefix("torch.")) for name, t in named]
        yield Bucket(specs, _concatenate_bytes([tensor for _, tensor in named]))


def _with_quantized(tensors: NamedTensors, quantized: frozenset[str]) -> NamedTensors:
    """Replace each weight named in `quantized` with its FP8 values and their scales."""
    for name, tensor in tensors:
        if name in quantized:
            parts = _quantized_shapes(tensor) if tensor.is_meta else quantize_blocks(tensor)
            yield from zip((name, f"{name}_scale_inv"), parts, strict=True)
        else:
            yield name, tensor


def _quantized_shapes(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return meta tensors with the shapes and dtypes of `quantize_blocks(weight)`."""
    values = torch.empty(weight.shape, dtype=torch.float8_e4m3fn, device="meta")
    return values, torch.empty([math.ceil(side / BLOCK) for side in weight.shape], dtype=torch.float32, device="meta")


def _concatenate_bytes(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_meta:
        return torch.empty(sum(tensor.nbytes for tensor in tensors), dtype=torch.uint8, device="meta")
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])
