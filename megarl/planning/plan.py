"""`megarl plan`: what a config needs on given GPUs, from the model's config.json alone."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from megarl.config.schema import Config, ParallelConfig
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.block_fp8 import quantized_names
from megarl.models.weight_table import count_parameters, hf_shapes
from megarl.planning.batch_shapes import longest_row
from megarl.planning.fit import check_servers
from megarl.planning.flops import GPUS
from megarl.planning.hardware import Machine, choose_kernels, weight_dtype
from megarl.planning.layout import plan_layout
from megarl.planning.memory import (
    DTYPE_BYTES,
    GIB,
    Bytes,
    host_bytes,
    loading_bytes,
    peak_trainer_bytes,
    push_bytes,
    trainer_bytes,
    uneven_routing_bytes,
)
from megarl.planning.placement import count_ranks, place
from megarl.planning.server_layout import named_flags, server_layout
from megarl.planning.server_sizing import memory_fraction

_DEFAULT_GPUS_PER_NODE = 8
_RUNTIME_BYTES = 4 * GIB  # A process's CUDA context, NCCL's buffers and workspaces.
_USABLE_FRACTION = 0.95  # The rest is left for fragmentation.


def spread_gpus(config: Config, gpus: int | None) -> int:
    """Return the number of GPUs on a node. With `gpus`, also set `cluster.nodes` so that there are that many in all."""
    cluster = config.cluster
    per_node = _DEFAULT_GPUS_PER_NODE if cluster.gpus_per_node in ("auto", 0) else int(cluster.gpus_per_node)
    if gpus:
        cluster.nodes, per_node = max(gpus // per_node, 1), min(gpus, per_node)
        if gpus % per_node:
            raise UserError(f"--gpus={gpus} does not fill nodes of {per_node}. Set cluster.gpus_per_node.")
    return per_node


def planned_machine(gpu: str, gpus_per_node: int) -> Machine:
    """Return a node with `gpus_per_node` GPUs of the model named `gpu`, and with Transformer Engine."""
    return Machine(
        gpus=tuple(map(str, range(gpus_per_node))),
        gpu_name=gpu,
        gpu_bytes=int(GPUS[gpu].gib * GIB),
        capability=GPUS[gpu].capability,
        has_te=True,
    )


def plan(config: Config, model: Architecture, gpu: str, gpus_per_node: int) -> dict[str, Any]:
    """Return what `megarl plan --json` prints: the memory of the config's layout, and all layouts that fit."""
    machine = planned_machine(gpu, gpus_per_node)
    planner, fitting = _Planner(config, model, machine), []
    try:
        configured = planner.assess(config.parallel)
    except UserError as error:
        configured = {"fits": False, "problem": str(error)}
    ranks = count_ranks(config, gpus_per_node) or 1
    sizes = [size for size in range(1, ranks + 1) if ranks % size == 0]
    for tp, pp, cp, ep in product(
        [n for n in sizes if n <= gpus_per_node], sizes, sizes, sizes if model.experts else [1]
    ):
        with contextlib.suppress(UserError):
            if ranks % (tp * pp * cp) == 0 and (found := planner.assess(ParallelConfig(tp, pp, cp, ep)))["fits"]:
                fitting.append(found["layout"] | {"peak_bytes": found["peak_bytes"]})
    # Least communication first: experts within a node, then few ranks in a replica, then TP before PP before CP.
    fitting.sort(key=lambda f: (f["ep"] > gpus_per_node, f["tp"] * f["pp"] * f["cp"], f["cp"], f["pp"], f["ep"]))
    return {
        "parameters": count_parameters(model),
        "gpu": gpu,
        "gpus": gpus_per_node * config.cluster.nodes,
        "gpu_bytes": machine.gpu_bytes,
        "longest_row": planner.longest_row,
        **configured,
        "layouts": fitting,
        "advised": fitting[0] if fitting else None,
    }


@dataclass(frozen=True)
class _Planner:
    """Estimates the memory of one config and model under different layouts."""

    config: Config
    model: Architecture
    machine: Machine

    @property
    def longest_row(self) -> int:
        return longest_row(self.config, self.model)

    def assess(self, parallel: ParallelConfig) -> dict[str, Any]:
        """Return a layout's memory by phase and whether it fits. Raise UserError if the layout cannot run at all."""
        config, gpus = replace(self.config, parallel=parallel), len(self.machine.gpus)
        layout = plan_layout(parallel, self.model, count_ranks(config, gpus), True, config.fp8.recipe)
        choose_kernels(config, self.machine, self.model)
        placement = place(config, gpus, layout.ranks, spread=False)
        model, row, is_shared = self.model, self.longest_row, placement.is_shared
        runtime = {"runtime_estimate": _RUNTIME_BYTES * (1 + is_shared)}

        def worst_stage(parts: Callable[[int], Bytes]) -> Bytes:
            return max(map(parts, range(layout.pp)), key=lambda stage: sum(stage.values())) | runtime

        def update(stage: int) -> Bytes:
            parts = trainer_bytes(config, model, layout, stage, row)
            if model.experts:
                parts["uneven_routing_estimate"] = uneven_routing_bytes(config, model, layout, stage, row)
            return parts

        phases = {"loading": worst_stage(partial(loading_bytes, config, model, layout)), "update": worst_stage(update)}
        if placement.servers:
            server = self._server
            phases["rollout"] = server | runtime
            phases["push"] = worst_stage(lambda stage: push_bytes(config, model, layout, stage, row, is_shared))
            if is_shared:
                phases["push"]["server_weights"] = server["server_weights"]
        peak = max(sum(parts.values()) for parts in phases.values())
        host = host_bytes(config, model, layout, is_shared)
        return {
            "layout": {name: getattr(layout, name) for name in ("tp", "pp", "cp", "ep", "dp")},
            "memory": phases,
            "host_memory": {name: size * placement.max_ranks_per_node() for name, size in host.items()},
            "trainer_bytes": peak_trainer_bytes(config, model, layout, row, placement),
            "peak_bytes": peak,
            "fits": peak <= _USABLE_FRACTION * self.machine.gpu_bytes,
        }

    @cached_property
    def _server(self) -> Bytes:
        """The least memory of a server on each of its GPUs. It does not depend on the trainer's layout."""
        config, model, value_bytes = self.config, self.model, DTYPE_BYTES[weight_dtype(self.config, True)]
        check_servers(config, model, self.machine)
        tp, sizes = config.rollout.tp, {name: math.prod(shape) for name, shape in hf_shapes(model).items()}
        quantized = quantized_names(model, config.fp8.rollout_skip) if config.fp8.rollout else frozenset()
        weights = sum(size * (1 if name in quantized else value_bytes) for name, size in sizes.items()) // tp
        cache = self.longest_row * sum(layer.attention.kv_cache_values(tp) for layer in model.layers) * value_bytes
        flags = named_flags(config.rollout.server_args)
        default = memory_fraction(self.machine.gpu_bytes, server_layout(config), flags, config.cluster.colocate)
        fraction = flags.get("mem_fraction_static", default)
        if weights + cache > fraction * self.machine.gpu_bytes:
            raise UserError(
                f"A server needs {(weights + cache) / GIB:.0f} GiB on each GPU for its weights and one row's KV cache. "
                "Raise rollout.tp."
            )
        return {"server_weights": weights, "cache_of_one_row": cache}
