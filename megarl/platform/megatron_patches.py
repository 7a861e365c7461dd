"""Runtime patches to Megatron-Core, on CPU ranks and on GPU ranks, each with its reason."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from megarl.platform.accumulation import add_embedding_gradient, add_matmul
from megarl.platform.torch_patches import treat_cpu_tensors_as_cuda

# With no driver, flash_mla (which SGLang installs) raises on import, and Megatron would pick Transformer
# Engine's and apex's CUDA kernels, and transformers fla's. The rest are only slow to import.
_HIDDEN_ON_CPU = (
    "flash_mla",
    "transformer_engine",
    "apex",
    "fla",
    "flashinfer",
    "flash_attn",
    "cutlass",
    "modelopt",
    "wandb",
)

# SGLang and the quantize extra install these, Megatron imports them if it can, and the trainer uses none. With a GPU
# their imports have side effects: DeepEP asserts that there is a CUDA toolkit, and that NCCL has no network plug-in.
_HIDDEN_ON_GPU = ("deep_ep", "flash_mla", "flashinfer", "modelopt")

# The Megatron modules that the trainer uses. Only modules that are already imported can be patched.
_USED_MODULES = (
    "distributed", "dist_checkpointing", "models.gpt.gpt_layer_specs", "optimizer", "pipeline_parallel",
    "models.gpt.experimental_attention_variant_module_specs",  # Every TransformerConfig imports it.
)  # fmt: skip


def hide_unused_packages() -> None:
    """On a GPU rank, keep Megatron from importing packages that the trainer does not use. Call before importing it."""
    _hide_packages(_HIDDEN_ON_GPU)


def fuse_gradient_accumulation(on_gpu: bool) -> None:
    """Let Megatron's local layers add weight gradients straight to their float32 buffers, on any device.

    Its linear layers need apex's kernel for that. Its embedding does so only for 3,073 to 8,192 tokens on a GPU.
    """
    layers: Any = importlib.import_module("megatron.core.tensor_parallel.layers")
    if not (on_gpu and layers._grad_accum_fusion_available):
        layers._grad_accum_fusion_available = True
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
            wgrad_gemm_accum_fp32=lambda inputs, grad, total: add_matmul(
                total, grad.flatten(0, -2).T, inputs.flatten(0, -2)
            )
        )
    embedding: Any = importlib.import_module("megatron.core.fusions.fused_embedding_wgrad")
    embedding.can_accumulate_embedding_wgrad = lambda *_: True
    embedding.accumulate_embedding_wgrad = add_embedding_gradient


@functools.cache
def run_megatron_on_cpu() -> None:
    """Give Megatron's modules a `torch` in which "cuda" means the CPU. Other libraries keep the real module."""
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Megatron compiles small functions, which needs a C++ compiler.
    _hide_packages(_HIDDEN_ON_CPU)
    modules: dict[str, Any] = sys.modules
    # Even when disabled, the decorator takes seconds to import the compiler.
    with mock.patch("torch.compile", lambda function=None, **_: function or (lambda function: function)):
        for name in _USED_MODULES:
            importlib.import_module(f"megatron.core.{name}")

    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: "cpu",  # Parameters and buffers are created on it.
        is_current_stream_capturing=lambda: False,  # Pipeline sends call this,
        synchronize=lambda *_: None,  # and this.
        Stream=_NoStream,  # Gradient reduction and the expert dispatcher use side streams.
        current_stream=_NoStream,
        stream=contextlib.nullcontext,
        manual_seed=torch.default_generator.manual_seed,  # For the RNG tracker and activation checkpointing.
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    # Schedules, the optimizer and clipping hard-code device="cuda".
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones")}
    view = _Overlay(torch, cuda=cuda, **factories)
    for name, module in list(modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            module.torch = view
            if "_set_cuda_rng_state" in vars(module):
                module._get_cuda_rng_state = cuda.get_rng_state
                module._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)

    # Megatron converts only CUDA tensors, and all_to_all refuses tensors as split sizes.
    modules["megatron.core.transformer.moe.token_dispatcher"].maybe_move_tensor_to_cpu = (
        lambda tensor, as_numpy=False, **_: tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )
    # For speed and memory: these work in place, and gloo would copy the whole buffer even for a single rank.
    buffers = modules["megatron.core.distributed.param_and_grad_buffer"]
    for name in ("dist_reduce_scatter_func", "dist_all_gather_func"):
        setattr(buffers, name, _skip_for_one_rank(getattr(buffers, name)))
    treat_cpu_tensors_as_cuda()


def _hide_packages(names: tuple[str, ...]) -> None:
    """Make importing these packages raise ImportError, unless they are already imported."""
    modules: dict[str, Any] = sys.modules
    modules.update({name: None for name in names if name not in modules})


class _Overlay(ModuleType):
    """A proxy for a module that overrides some of its attributes."""

    def __init__(self, module: ModuleType, **names: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _NoStream:
    """A no-op CUDA stream or event. Work on a CPU is already synchronous."""

    def record_event(self, *_: Any) -> "_NoStream":
        return self

    wait_stream = wait_event = synchronize = record_event


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wrap a tensor factory so that it makes CPU tensors when it is asked for CUDA ones."""

    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _skip_for_one_rank(collective: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, group, **kwargs: collective(*args, group=group, **kwargs) if group.size() > 1 else None
