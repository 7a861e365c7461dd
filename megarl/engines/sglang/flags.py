"""The command-line flags of an SGLang server."""

import json
import math
from typing import Any

from megarl.core.system.network import LOOPBACK
from megarl.engines.interface import EngineSettings
from megarl.models.lora import Lora, sglang_modules
from megarl.planning.server_layout import ServerLayout, named_flags
from megarl.planning.server_sizing import decode_graph_batch, max_running_requests, memory_fraction

# SGLang reserves a few positions of its context length. No request goes beyond the model's real context.
_CONTEXT_MARGIN = 8
_VOCABULARY_PADDING = 64
_STATES_PER_REQUEST = 3  # On a CPU, SGLang needs this many slots of linear attention's state to run a request.
_OVERRIDES = "json_model_override_args"
SHARED_MEMORY_FRACTION = 0.78  # For a GPU of unknown size. `memory_fraction` gives about this for 80 GB.


def server_flags(settings: EngineSettings) -> dict[str, Any]:
    """Return the server's flags by name. The user's `rollout.server_args` override megarl's."""
    context, user_flags = settings.max_length + _CONTEXT_MARGIN, named_flags(settings.server_args)
    layout = ServerLayout(settings.tp, settings.ep, settings.attention_dp)
    awaits_push = settings.model.is_megatron or settings.quantization or settings.is_shared  # It need not read weights.
    flags: dict[str, Any] = {
        "model_path": settings.model.path,
        "load_format": "dummy" if awaits_push and not settings.lora else "auto",
        "host": LOOPBACK,
        "port": settings.ports[0],
        "nccl_port": settings.ports[1],
        "dtype": settings.dtype,
        "context_length": context,
        "max_running_requests": max_running_requests(layout, settings.concurrency),
        "random_seed": settings.seed % 2**31,
        "enable_deterministic_inference": settings.deterministic,  # Without it, seeds are silently ignored.
        "skip_tokenizer_init": not settings.reads_text,
        "skip_server_warmup": True,
        "log_level_http": "warning",
        **_parallel_flags(settings, layout, user_flags),
    }
    if settings.quantization:
        flags["quantization"] = "fp8"
        if any("experts" in module for module in settings.quantization["ignored_layers"]):
            # SGLang would put a shared expert into the others' tensor, whatever the precision of each.
            flags["disable_shared_experts_fusion"] = True
    if settings.returns_routes:
        flags["enable_return_routed_experts"] = True
        if settings.capability >= (10, 0) and not user_flags.get("moe_a2a_backend"):
            flags["moe_runner_backend"] = "triton"  # Its default there routes inside the kernel, and reports nothing.
    if settings.lora:
        flags |= _lora_flags(settings, settings.lora)
    if settings.gpus:
        flags |= _gpu_flags(settings, layout, user_flags)
    else:
        flags |= {
            "device": "cpu",
            "attention_backend": "torch_native",
            "disable_overlap_schedule": True,
            "sleep_on_idle": True,
            "max_total_tokens": max(16384, 2 * context),
        }
        if settings.model.architecture.linear_attention:  # It would take a share of the machine's whole memory.
            flags["max_mamba_cache_size"] = _STATES_PER_REQUEST * settings.concurrency
    return flags | user_flags | _config_overrides(settings, user_flags)


def command_line(flags: dict[str, Any]) -> list[str]:
    """Return the flags as command-line arguments. None and False give none."""
    arguments = []
    for name, value in flags.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            arguments.append(f"--{name.replace('_', '-')}")
            arguments += (json.dumps(item) if isinstance(item, dict) else str(item) for item in values)
    return arguments


def _config_overrides(settings: EngineSettings, user_flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flag that changes the model's config, if megarl needs it. The user's own changes are kept."""
    changes = dict(settings.model.architecture.sglang_fields)
    if settings.quantization:
        changes["quantization_config"] = settings.quantization
    if not changes:
        return {}
    own = user_flags.get(_OVERRIDES) or {}
    return {_OVERRIDES: changes | (json.loads(own) if isinstance(own, str) else own)}


def _parallel_flags(settings: EngineSettings, layout: ServerLayout, user_flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that split the server over its GPUs and its nodes."""
    flags: dict[str, Any] = {"tp_size": settings.tp}
    if settings.ep > 1:
        flags["ep_size"] = settings.ep
    if settings.attention_dp > 1:
        flags["attn_dp_size"] = settings.attention_dp
        # Without this flag every GPU gathers the logits of all attention ranks. With it, SGLang fails to gather a
        # vocabulary that it has padded, and refuses its other remedy.
        vocabulary = settings.model.architecture.vocabulary
        can_gather = layout.attention_tp == 1 or vocabulary % math.lcm(_VOCABULARY_PADDING, layout.attention_tp) == 0
        flags["enable_dp_lm_head"] = can_gather and not user_flags.get("enable_tp_lm_head_all_to_all")
        flags["dist_init_addr"] = f"{LOOPBACK}:{settings.ports[1]}"  # Its sockets take the ports that follow.
    if settings.spans_nodes:
        flags |= {"nnodes": len(settings.addresses), "node_rank": settings.node_rank}
        flags["dist_init_addr"] = f"{settings.addresses[0]}:{settings.ports[1]}"
    return flags


def _lora_flags(settings: EngineSettings, lora: Lora) -> dict[str, Any]:
    """Return the flags of a server that holds one adapter at a time."""
    return {
        "enable_lora": True,
        "max_lora_rank": lora.rank,
        "lora_target_modules": list(sglang_modules(lora)),
        "max_loras_per_batch": 1,
        "lora_strict_loading": True,  # Without it, a tensor that matches no layer is skipped.
        "lora_backend": None if settings.gpus else "torch_native",
        "enable_weights_cpu_backup": bool(settings.gpus and settings.is_shared),  # No push restores the base model.
    }


def _gpu_flags(settings: EngineSettings, layout: ServerLayout, user_flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that size the CUDA graphs and, on a shared GPU, leave memory for the trainer."""
    flags: dict[str, Any] = {}
    if size := settings.gpu_bytes:
        batch = decode_graph_batch(size, layout, settings.load, settings.concurrency, user_flags)
        flags["cuda_graph_max_bs_decode"] = batch
    if settings.is_shared:
        fraction = memory_fraction(size, layout, flags | user_flags, is_shared=True) if size else SHARED_MEMORY_FRACTION
        flags |= {"enable_memory_saver": True, "mem_fraction_static": fraction}
    return flags
