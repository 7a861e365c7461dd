"""The servers' part of `megarl plan`: their weights and KV cache, and the sizes that fit. Imports no torch."""

import contextlib
import math
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.planning.batch_shapes import longest_row
from megarl.planning.fit import check_server_split
from megarl.planning.hardware import Machine, server_concurrency, weight_dtype
from megarl.planning.memory import DTYPE_BYTES, GIB
from megarl.planning.placement import count_ranks, place
from megarl.planning.server_layout import ServerLayout, divisors, integer_flag, named_flags, server_layout
from megarl.planning.server_sizing import decode_graph_batch, memory_fraction, server_load
from megarl.planning.server_weights import server_weight_bytes

_CONTEXT_BYTES = GIB  # An estimate of what each process holds on a GPU before SGLang measures the free memory.
_NODES_TRIED = (2, 4, 8)  # For a server that spans nodes.
_STATE_RATIO = 0.9  # SGLang's default memory for linear attention's states, divided by that for the KV cache.
_STATES_PER_ROW = 5  # The slots that it needs for a running request on a GPU, where it overlaps its scheduling.


@dataclass(frozen=True)
class ServerPlan:
    """What each of a run's `count` servers holds. Bytes are those of one GPU, and tokens and rows of one server."""

    layout: ServerLayout
    count: int
    nodes: int
    weight_bytes: int
    row_bytes: int  # The KV cache of the longest row, on each GPU of its attention rank.
    cache_bytes: int
    cache_tokens: int
    cache_rows: int  # Of the longest length, with no prefix shared.
    load_rows: int  # The rows that a rollout has in flight.

    @property
    def fits(self) -> bool:
        return self.cache_rows > 0

    @property
    def has_ample_cache(self) -> bool:
        """Whether the cache holds the whole load, or has at least a third of the server's memory."""
        return self.cache_rows >= self.load_rows or 2 * self.cache_bytes >= self.weight_bytes

    def to_json(self) -> dict[str, Any]:
        sizes = {name: value for name, value in vars(self).items() if name not in ("layout", "row_bytes")}
        return vars(self.layout) | sizes | {"fits": self.fits}


def plan_servers(config: Config, model: Architecture, machine: Machine) -> ServerPlan:
    """Return the plan of the config's servers, or raise UserError if they cannot split the model or be placed."""
    check_server_split(config, model, machine)
    gpus, layout, row = len(machine.gpus), server_layout(config), longest_row(config, model)
    placement = place(config, gpus, count_ranks(config, gpus) or 1, spread=False)
    flags, concurrency = named_flags(config.rollout.server_args), server_concurrency(config, on_gpu=True)
    load = server_load(config, len(placement.servers), concurrency)
    graphs = {"cuda_graph_max_bs_decode": decode_graph_batch(machine.gpu_bytes, layout, load, concurrency, flags)}
    own_fraction = memory_fraction(machine.gpu_bytes, layout, graphs | flags, placement.is_shared)
    fraction = chosen if isinstance(chosen := flags.get("mem_fraction_static"), int | float) else own_fraction
    weights = server_weight_bytes(config, model, layout)
    room = fraction * (machine.gpu_bytes - _CONTEXT_BYTES * (1 + placement.is_shared)) - weights
    value_bytes = 1 if "fp8" in str(flags.get("kv_cache_dtype")) else DTYPE_BYTES[weight_dtype(config, True)]
    token_bytes = value_bytes * sum(layer.attention.kv_cache_values(layout.attention_tp) for layer in model.layers)
    most_rows = math.inf
    if linear := model.linear_attention:  # SGLang sets a share of the room aside for its states.
        ratio = given if isinstance(given := flags.get("mamba_full_memory_ratio"), int | float) else _STATE_RATIO
        layers = sum(layer.attention == linear for layer in model.layers)
        state_bytes = layers * linear.server_state_bytes(layout.attention_tp, DTYPE_BYTES[weight_dtype(config, True)])
        slots = integer_flag(flags, "max_mamba_cache_size", 0) // layout.attention_dp
        slots = slots or max(math.floor(room * ratio / (1 + ratio) / state_bytes), 0)
        room, most_rows = room - slots * state_bytes, slots // _STATES_PER_ROW
    tokens = max(math.floor(room / token_bytes), 0)  # Of one attention rank.
    tokens = min(tokens, integer_flag(flags, "max_total_tokens", tokens))
    return ServerPlan(
        layout=layout,
        count=len(placement.servers),
        nodes=placement.server_nodes,
        weight_bytes=weights,
        row_bytes=row * token_bytes,
        cache_bytes=tokens * token_bytes,
        cache_tokens=tokens * layout.attention_dp,
        cache_rows=int(min(tokens // row, most_rows)) * layout.attention_dp,
        load_rows=load,
    )


def fitting_servers(config: Config, model: Architecture, machine: Machine) -> list[ServerPlan]:
    """Return the best servers of each `rollout.tp` that fits, with the recommended ones first.

    Those are the narrowest with an ample cache, since a wider server communicates more. If no cache is ample, they
    are those that together cache the most tokens.
    """
    node, found = len(machine.gpus), []
    for tp in [*divisors(node), *(node * nodes for nodes in _NODES_TRIED)]:
        ranks = divisors(tp) if model.experts else [1]
        plans = [plan for attention_dp in ranks if (plan := _plan_with(config, model, machine, tp, attention_dp))]
        if fitting := [plan for plan in plans if plan.fits]:
            found.append(max(fitting, key=lambda plan: plan.cache_tokens))
    return sorted(found, key=lambda p: (0, p.layout.tp) if p.has_ample_cache else (1, -p.count * p.cache_tokens))


def _plan_with(config: Config, model: Architecture, machine: Machine, tp: int, attention_dp: int) -> ServerPlan | None:
    """Plan servers of these sizes on the config's GPUs, with the highest `rollout.ep` that works, or return None."""
    rollout = config.rollout
    servers = rollout.servers if rollout.servers == "auto" else max(rollout.servers * rollout.tp // tp, 1)
    for ep in reversed(divisors(tp) if model.experts else [1]):
        resized = replace(rollout, servers=servers, tp=tp, ep=ep, attention_dp=attention_dp)
        with contextlib.suppress(UserError):
            return plan_servers(replace(config, rollout=resized), model, machine)
    return None
