"""Sizing an SGLang server: its running requests, its largest CUDA graph, and its share of a GPU's memory."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from megarl.config.schema import Config
from megarl.config.tasks import task_configs
from megarl.envs.registry import max_concurrent_episodes
from megarl.planning.server_layout import ServerLayout, integer_flag

_MIB = 2**20
_LARGEST_DECODE_GRAPH = 512
_DEEPEP_MIB = 2 * 1024  # What SGLang reserves for DeepEP's buffers.
_MIN_FRACTION = 0.1  # On a GPU below 8 GB the reserves would leave nothing.
# SGLang takes its fraction of the memory that is free as it starts, so the trainer's CUDA context is counted already.
# This is an estimate of what the trainer adds later and keeps through a rollout: NCCL's buffers and workspaces.
TRAINER_LEFTOVER_MIB = 3 * 1024


class _Defaults(NamedTuple):
    """SGLang's default sizes for GPUs with less than `below_gib` of memory."""

    below_gib: float
    prefill_tokens: int
    prefill_graphs: int
    decode_batch: int
    decode_batch_from_tp_4: int


_SGLANG_DEFAULTS = (
    _Defaults(20, 2048, 42, 8, 8),
    _Defaults(35, 4096, 50, 48, 160),
    _Defaults(60, 4096, 50, 32, 160),
    _Defaults(160, 8192, 58, 256, 512),
    _Defaults(math.inf, 16384, 74, 512, 512),
)


def server_load(config: Config, servers: int, concurrency: int, trains: bool = True) -> int:
    """Return the most requests that one server decodes at a time in a rollout."""
    rollout = config.rollout
    # A prompt's samples stay on one server. An evaluation sends all its problems at once, however many they are.
    step = math.ceil(rollout.prompts / servers) * max(task.rollout.samples for task in task_configs(config))
    load = min(step * (1 + rollout.max_staleness), concurrency) if trains else concurrency
    return min(load, max_concurrent_episodes(config) or load)


def max_running_requests(layout: ServerLayout, concurrency: int) -> int:
    """Return the flag of that name. SGLang divides it among the attention ranks, rounding down."""
    # An attention rank's CUDA graphs need batches that divide among its GPUs.
    return concurrency if layout.attention_dp == 1 else math.ceil(concurrency / layout.tp) * layout.tp


def decode_graph_batch(
    gpu_bytes: int, layout: ServerLayout, load: int, concurrency: int, user_flags: Mapping[str, Any]
) -> int:
    """Return an attention rank's largest batch to capture a CUDA graph for. A larger batch decodes without a graph."""
    defaults, ranks = _defaults(gpu_bytes), layout.attention_dp
    default = defaults.decode_batch if layout.tp < 4 else defaults.decode_batch_from_tp_4
    running = min(integer_flag(user_flags, "max_running_requests", concurrency), concurrency)
    wanted = max(default, min(math.ceil(load / ranks), _LARGEST_DECODE_GRAPH))
    return min(wanted, max_running_requests(layout, running) // ranks)


def memory_fraction(gpu_bytes: int, layout: ServerLayout, flags: Mapping[str, Any], is_shared: bool) -> float:
    """Return `mem_fraction_static`: SGLang's own, less what the trainer leaves on a GPU that it shares."""
    defaults = _defaults(gpu_bytes)
    # SGLang divides this among the attention ranks, but only after it has reserved memory for the whole.
    prefill_tokens = integer_flag(flags, "chunked_prefill_size", defaults.prefill_tokens)
    if prefill_tokens <= 0:  # Prefills are not chunked.
        prefill_tokens = integer_flag(flags, "max_prefill_tokens", 16384)
    batch = integer_flag(flags, "cuda_graph_max_bs_decode", _LARGEST_DECODE_GRAPH)
    graphs: float = 2 * batch + 8 * defaults.prefill_graphs
    if layout.attention_dp > 1:  # The experts run on the batches of all attention ranks together.
        graphs += batch * layout.attention_dp * (4.5 if batch > 300 else 3)
    reserve_mib = 512 + 1.5 * max(prefill_tokens, 2048) + 128 * layout.tp + graphs
    if gpu_bytes > 60 * 1024 * _MIB:
        reserve_mib = max(reserve_mib, 10 * 1024)
    reserve_mib += _DEEPEP_MIB * (flags.get("moe_a2a_backend") == "deepep") + TRAINER_LEFTOVER_MIB * is_shared
    return max(round(1 - reserve_mib * _MIB / gpu_bytes, 3), _MIN_FRACTION)


def _defaults(gpu_bytes: int) -> _Defaults:
    return next(defaults for defaults in _SGLANG_DEFAULTS if gpu_bytes < defaults.below_gib * 1024 * _MIB)
