"""Sizing an SGLang server: its largest CUDA graph, and its share of a GPU that the trainer also uses."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from megarl.config.schema import Config
from megarl.envs.registry import environment_spec

_MIB = 2**20
_LARGEST_DECODE_GRAPH = 512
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
    step = math.ceil(rollout.prompts / servers) * rollout.samples
    load = min(step * (1 + rollout.max_staleness), concurrency) if trains else concurrency
    return min(load, environment_spec(config).max_concurrent_episodes() or load)


def decode_graph_batch(gpu_bytes: int, tp: int, load: int, concurrency: int) -> int:
    """Return the largest batch to capture a CUDA graph for. A larger batch decodes without a graph."""
    defaults = _defaults(gpu_bytes)
    default = defaults.decode_batch if tp < 4 else defaults.decode_batch_from_tp_4
    return min(max(default, min(load, _LARGEST_DECODE_GRAPH)), concurrency)


def shared_memory_fraction(gpu_bytes: int, tp: int, flags: Mapping[str, Any]) -> float:
    """Return `mem_fraction_static` for a GPU that the trainer shares: SGLang's own, less what the trainer leaves."""
    defaults = _defaults(gpu_bytes)
    prefill_tokens = integer_flag(flags, "chunked_prefill_size", defaults.prefill_tokens)
    if prefill_tokens <= 0:  # Prefills are not chunked.
        prefill_tokens = integer_flag(flags, "max_prefill_tokens", 16384)
    graphs = 2 * integer_flag(flags, "cuda_graph_max_bs_decode", _LARGEST_DECODE_GRAPH) + 8 * defaults.prefill_graphs
    sglang_reserve_mib = 512 + 1.5 * max(prefill_tokens, 2048) + 128 * tp + graphs
    if gpu_bytes > 60 * 1024 * _MIB:
        sglang_reserve_mib = max(sglang_reserve_mib, 10 * 1024)
    return max(round(1 - (sglang_reserve_mib + TRAINER_LEFTOVER_MIB) * _MIB / gpu_bytes, 3), _MIN_FRACTION)


def flag_name(name: str) -> str:
    """Return an SGLang flag in the form that `server_args` uses: `--tp-size` becomes `tp_size`."""
    return name.lstrip("-").replace("-", "_")


def integer_flag(flags: Mapping[str, Any], name: str, default: int) -> int:
    """Return a flag if it is an integer, and otherwise `default`. SGLang's own parser checks other values."""
    return value if isinstance(value := flags.get(name), int) else default


def _defaults(gpu_bytes: int) -> _Defaults:
    return next(defaults for defaults in _SGLANG_DEFAULTS if gpu_bytes < defaults.below_gib * 1024 * _MIB)
