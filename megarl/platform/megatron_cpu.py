"""Every runtime patch that unmodified Megatron-Core needs to run on CPU ranks, each with its reason."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch

# With no driver, flash_mla (which SGLang installs) raises on import, and Megatron would pick Transformer
# Engine's and apex's CUDA kernels. The rest are only slow to import.
_HIDDEN = ("flash_mla", "transformer_engine", "apex", "flashinfer", "flash_attn", "cutlass", "modelopt", "wandb")

# Only modules that are imported by then can be patched.
_USED = (
    "distributed", "dist_checkpointing", "models.gpt.gpt_layer_specs", "optimizer", "pipeline_parallel",
    "models.gpt.experimental_attention_variant_module_specs",  # Every TransformerConfig imports it.
)  # fmt: skip


class _Overlay(ModuleType):
    """Looks like a module, apart from the names that are set on it."""

    def __init__(self, module: ModuleType, **names: Any) -> None:
        super().__init__(module.__name__)
        vars(self).update(names, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _NoStream:
    """A CUDA stream or event, where all work is already synchronous."""

    def record_event(self, *_: Any) -> "_NoStream":
        return self

    wait_stream = wait_event = synchronize = record_event


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, group, **kwargs: collective(*args, group=group, **kwargs) if group.size() > 1 else None


def _cuda_type_name(parameter: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result: Any = torch.Tensor.type(parameter, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


@functools.cache
def run_megatron_on_cpu() -> None:
    """Give Megatron's modules a `torch` in which "cuda" means the CPU. Other libraries keep the real one."""
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Megatron compiles small functions, which takes a C++ compiler.
    modules: dict[str, Any] = sys.modules
    modules.update({name: None for name in _HIDDEN if name not in modules})
    # Even when disabled, the decorator takes seconds to import the compiler.
    with mock.patch("torch.compile", lambda function=None, **_: function or (lambda function: function)):
        for name in _USED:
            importlib.import_module(f"megatron.core.{name}")

    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: "cpu",  # Parameters and buffers are made there.
        is_current_stream_capturing=lambda: False,  # Pipeline sends ask.
        synchronize=lambda *_: None,  # Pipeline sends.
        Stream=_NoStream,  # Gradient reduction and the expert dispatcher use side streams.
        current_stream=_NoStream,
        stream=contextlib.nullcontext,
        manual_seed=torch.default_generator.manual_seed,  # The tracker of random state, and recomputation.
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    # Schedules, the optimizer and clipping name the device outright.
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
        setattr(buffers, name, _unless_alone(getattr(buffers, name)))
    # These two are process-wide. Tied embeddings are moved with .cuda() before stages exchange them, and the
    # distributed optimizer compares Parameter.type() with "torch.cuda.FloatTensor".
    torch.Tensor.cuda = lambda self, *_, **__: self  # type: ignore[method-assign]
    torch.nn.Parameter.type = _cuda_type_name  # type: ignore[method-assign, assignment]
