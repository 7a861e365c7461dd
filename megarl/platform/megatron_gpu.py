"""Every runtime patch that unmodified Megatron-Core needs on GPU ranks, each with its reason."""

import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

# SGLang and the quantize extra install these, Megatron imports them if it can, and the trainer uses none. With a GPU
# their imports do real work: DeepEP's asserts that there is a CUDA toolkit, and that NCCL has no network plug-in.
_HIDDEN = ("deep_ep", "flash_mla", "flashinfer", "modelopt")


def hide_unused_packages() -> None:
    """Call before Megatron is imported."""
    modules: dict[str, Any] = sys.modules
    modules.update({name: None for name in _HIDDEN if name not in modules})


def output_layer_without_apex() -> AbstractContextManager[object]:
    """For building a model of Transformer Engine's layers, which fuse gradient accumulation on their own.

    Only the output layer's constructor asks for apex's kernel, and the head never calls that layer.
    """
    return mock.patch("megatron.core.tensor_parallel.layers._grad_accum_fusion_available", True)
