"""Fills a bucket's flat buffer from gathered weights."""

import torch
from torch import Tensor

from megarl.checkpoint.hf_files import NamedTensors
from megarl.models.block_fp8 import SCALE_SUFFIX
from megarl.weight_sync.buckets import Bucket, spec_bytes
from megarl.weight_sync.fp8 import quantize_blocks


def pack(bucket: Bucket, tensors: NamedTensors, device: torch.device) -> Tensor:
    """Return the bucket's buffer, [bucket.nbytes] of uint8, given its weights' Hugging Face tensors.

    A tensor is quantized if the bucket has scales for it.
    """
    flat = torch.empty(bucket.nbytes, dtype=torch.uint8, device=device)
    pieces = flat.split([spec_bytes(spec) for spec in bucket.specs])
    places = {
        spec.name: piece.view(getattr(torch, spec.dtype)).view(spec.shape)
        for spec, piece in zip(bucket.specs, pieces, strict=True)
    }
    for name, tensor in tensors:
        if name + SCALE_SUFFIX in places:
            tensor, scales = quantize_blocks(tensor)
            places[name + SCALE_SUFFIX].copy_(scales)
        places[name].copy_(tensor)
    return flat
