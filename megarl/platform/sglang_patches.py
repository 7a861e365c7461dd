"""Runtime patches with which SGLang serves on an ordinary CPU, each with its reason. On a GPU it needs none."""

import importlib.machinery
import importlib.util
import multiprocessing
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from megarl.platform.seeded_sampling import draw
from megarl.platform.sglang_linear_attention import register_kernels

_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCH_COMPILE_DISABLE": "1",  # SGLang compiles small functions on first use.
    "SGLANG_NCCL_SO_PATH": os.devnull,  # It would set up NCCL, which a CUDA build of torch ships.
    "SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * 8),  # Lifts the limit of one rank for each NUMA node.
}


def prepare(model_files: list[str]) -> None:
    """Patch the server's main process. Call before SGLang is imported. `model_files` are SGLang's for the model."""
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    _stub_kernels()
    register_kernels()
    # SGLang imports Megatron if it can, and Megatron then loads a library that needs a CUDA driver.
    sys.modules["megatron"] = None  # type: ignore[assignment]
    # For speed: SGLang would import every model file, and import itself again in each process it spawns.
    spec = importlib.util.find_spec("sglang")
    assert spec and spec.origin
    models = {module.name for module in pkgutil.iter_modules([str(Path(spec.origin).parent / "srt" / "models")])}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(sorted(models - set(model_files)))
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = _do_nothing

    from sglang.srt.arg_groups import choices

    # Seeds are honoured only in deterministic mode, which knows only GPU attention back ends.
    choices.add_deterministic_attention_backend_choices(["torch_native"])
    choices.add_radix_supported_deterministic_attention_backend_choices(["torch_native"])


def run_scheduler(*args: Any, **kwargs: Any) -> Any:
    """Patch SGLang's scheduler process, which holds the model, and then run it."""
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import sampler
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.managers.scheduler import run_scheduler_process
    from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
    from sglang.srt.model_executor.model_runner import ModelRunner

    # Some request handlers synchronize CUDA whenever torch is a CUDA build.
    torch.cuda.synchronize = _do_nothing
    # Deterministic mode's sampler and matmuls are compiled GPU kernels.
    sampler.multinomial_with_seed = lambda logprobs, seeds, positions: draw(
        logprobs.exp(), seeds.tolist(), positions.tolist()
    )
    ModelRunner.maybe_enable_batch_invariant_mode = _do_nothing
    # It keeps the stock name, which SGLang checks for to turn off graph capture and Triton.
    register_attention_backend("torch_native")(_batched_attention)
    # Under expert parallelism another rank's expert has the id -1, which only the compiled kernels skip.
    fused_moe_native.moe_forward_native = _own_experts
    # An attention rank gathers its logits into a stacked tensor, which NCCL accepts and gloo does not.
    gather = parallel_state.all_gather_single
    parallel_state.all_gather_single = lambda output, shard, **options: gather(
        output.view(-1), shard.reshape(-1), **options
    )
    # The routes for replay would go into memory that CUDA pins.
    ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)
    if any(getattr(argument, "enable_lora", False) for argument in args):
        _allow_adapters()
    importlib.import_module("sglang.srt.models.registry")  # It imports the model's files.
    if "sglang.srt.models.qwen3_5" in sys.modules:
        _replace_triton_kernels()
    if deepseek_v2 := sys.modules.get("sglang.srt.models.deepseek_v2"):
        # Its other forms of latent attention need compiled kernels.
        latent = deepseek_v2.DeepseekV2AttentionMLA
        latent.dispatch_attn_forward_method = lambda *_: deepseek_v2.AttnForwardMethod.MLA
    return run_scheduler_process(*args, **kwargs)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _stub_kernels() -> None:
    """Replace sgl_kernel, whose import needs a CUDA driver, with a module whose functions all raise.

    No supported model calls one on a CPU.
    """

    def lookup(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def unavailable(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"sgl_kernel.{name} is not available on a CPU")

        return unavailable

    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("sgl_kernel", None, is_package=True))
    vars(module)["__getattr__"] = lookup
    sys.modules["sgl_kernel"] = module


def _allow_adapters() -> None:
    from sglang.srt.configs import update_config
    from sglang.srt.lora import layers
    from sglang.srt.lora.backend import torch_backend

    def unpinned(make: Any) -> Any:
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    # The MLPs would be padded for compiled kernels, and the adapters would then not fit them.
    update_config.DEFAULT_MOE_PADDING_SIZE = 1
    # The LoRA layers pin their small index tensors, which needs a CUDA driver.
    vars(own_torch := ModuleType("torch")).update(
        vars(torch), tensor=unpinned(torch.tensor), zeros=unpinned(torch.zeros)
    )
    layers.torch = torch_backend.torch = own_torch
    torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[assignment, method-assign, misc]


def _replace_triton_kernels() -> None:
    """Replace the two Triton kernels that Qwen3.5 calls on any device."""
    from sglang.kernels.ops.attention.fla import layernorm_gated
    from sglang.srt.models import qwen2_moe

    layernorm_gated.RMSNorm.forward = lambda norm, x, z: F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps) * F.silu(z)
    qwen2_moe.fused_gate_sigmoid_mul_add = lambda hidden, gate, shared, output: output.add_(
        (hidden @ gate.view(-1, 1)).sigmoid() * shared
    )


def _own_experts(layer: Any, hidden: torch.Tensor, routing: Any, _config: Any) -> torch.Tensor:
    """Return the weighted sum of this rank's SwiGLU experts, for `hidden` of shape [tokens, hidden size]."""
    weights, ids, _logits = routing
    output = torch.zeros_like(hidden, dtype=weights.dtype)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (hidden[tokens] @ layer.w13_weight[expert].T).chunk(2, dim=-1)
        result = (torch.nn.functional.silu(gate) * up) @ layer.w2_weight[expert].T
        output.index_add_(0, tokens, result * weights[tokens, choices, None])
    return output.to(hidden.dtype)


def _batched_attention(runner: Any) -> Any:
    """Return a faster attention backend, with one SDPA call for each decode step in place of one for each request."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    class BatchedDecode(TorchNativeAttnBackend):
        def init_forward_metadata(self, batch: Any) -> None:
            super().init_forward_metadata(batch)
            if batch.forward_mode.is_decode():
                width = int(batch.seq_lens.max())
                is_live = torch.arange(width) < batch.seq_lens[:, None]
                slots = self.req_to_token_pool.req_to_token[batch.req_pool_indices, :width]
                self.slots = (slots * is_live).flatten()  # Padding reads the reserved slot 0.
                self.mask = is_live[:, None, None, :]

        def get_cpu_graph_seq_len_fill_value(self) -> int:
            """Return the length of the rows that pad an attention rank's batch. The stock backend has none."""
            return 1

        def _run_sdpa_forward_decode(
            self, query: Any, output: Any, keys: Any, values: Any, *_: Any, scaling: float, **__: Any
        ) -> Any:
            rows, _heads, head_dim = query.shape
            keys, values = (
                cache.index_select(0, self.slots).to(query.dtype).unflatten(0, (rows, -1)).transpose(1, 2)
                for cache in (keys, values)
            )
            # The query heads that share a key head take the place of the query axis.
            folded = query.reshape(rows, keys.shape[1], -1, head_dim)
            result = torch.nn.functional.scaled_dot_product_attention(folded, keys, values, self.mask, scale=scaling)
            return output.copy_(result.reshape(output.shape))

    return BatchedDecode(runner)
