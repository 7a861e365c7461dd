"""`megarl plan`: what a config needs on given GPUs, from the model's config.json alone."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config, ParallelConfig
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.models.weight_table import count_parameters
from megarl.planning.batch_shapes import longest_row
from megarl.planning.flops import GPUS
from megarl.planning.hardware import Machine, choose_kernels
from megarl.planning.memory import (
    GIB,
    USABLE_GPU_FRACTION,
    Bytes,
    distinct_stages,
    host_bytes,
    loading_bytes,
    peak_trainer_bytes,
    push_bytes,
    runtime_bytes,
    update_bytes,
)
from megarl.planning.placement import Placement, count_ranks, place
from megarl.planning.scoring_models import has_frozen_experts, policy_layout
from megarl.planning.server_layout import divisors
from megarl.planning.server_plan import ServerPlan, fitting_servers, plan_servers
from megarl.planning.token_budget import token_budget, with_max_tokens

_DEFAULT_GPUS_PER_NODE = 8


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
    """Return a node with `gpus_per_node` GPUs of the model named `gpu`, and with Transformer Engine and fla."""
    return Machine(
        gpus=tuple(map(str, range(gpus_per_node))),
        gpu_name=gpu,
        gpu_bytes=int(GPUS[gpu].gib * GIB),
        capability=GPUS[gpu].capability,
        has_te=True,
        has_fla=True,
    )


def plan(config: Config, model: Architecture, gpu: str, gpus_per_node: int) -> dict[str, Any]:
    """Return what `megarl plan --json` prints: the memory of the config's layout and servers, and all that fit."""
    machine = planned_machine(gpu, gpus_per_node)
    servers, fitting = None, []
    options = fitting_servers(config, model, machine) if needs_engines(config) else []
    try:
        if needs_engines(config):
            servers = plan_servers(config, model, machine)
            _check_room_for_a_row(servers)
        planner = _Planner(config, model, machine, servers)
        fitting = planner.fitting_layouts()
        configured = planner.assess(config.parallel)
    except UserError as error:
        configured = {"fits": False, "problem": str(error)}
    return {
        "parameters": count_parameters(model),
        "gpu": gpu,
        "gpus": gpus_per_node * config.cluster.nodes,
        "gpu_bytes": machine.gpu_bytes,
        "longest_row": longest_row(config, model),
        **configured,
        "layouts": fitting,
        "advised": fitting[0] if fitting else None,
        "servers": servers and servers.to_json(),
        "server_layouts": [option.to_json() for option in options],
        "advised_servers": options[0].to_json() if options else None,
    }


def _check_room_for_a_row(servers: ServerPlan) -> None:
    if not servers.fits:
        raise UserError(
            f"A server needs {(servers.weight_bytes + servers.row_bytes) / GIB:.0f} GiB on each GPU for its weights "
            "and one row's KV cache. Raise rollout.tp."
        )


@dataclass(frozen=True)
class _Planner:
    """Estimates the memory of one config and model under different layouts of the trainer."""

    config: Config
    model: Architecture
    machine: Machine
    servers: ServerPlan | None

    def assess(self, parallel: ParallelConfig) -> dict[str, Any]:
        """Return a layout's memory by phase and whether it fits. Raise UserError if the layout cannot run at all."""
        (config, layout), model, placement = self._with(parallel), self.model, self._placement
        phases, host = self._phases(config, layout), host_bytes(config, model, layout, placement.is_shared)
        return {
            "layout": _sizes(layout),
            "max_tokens": config.train.max_tokens,
            "memory": phases,
            "host_memory": {name: size * placement.max_ranks_per_node() for name, size in host.items()},
            "trainer_bytes": peak_trainer_bytes(config, model, layout, longest_row(config, model), placement),
            "peak_bytes": _peak(phases),
            "fits": _peak(phases) <= self._usable_bytes,
        }

    def fitting_layouts(self) -> list[dict[str, int]]:
        """Return the sizes and the peak of each layout that fits, with those that communicate least first."""
        node, sizes, found = len(self.machine.gpus), divisors(self._ranks), []
        within_node = [size for size in sizes if size <= node]
        expert_sizes = sizes if self.model.experts or has_frozen_experts(self.config) else [1]
        for tp, pp, cp, ep in product(within_node, sizes, sizes, expert_sizes):
            with contextlib.suppress(UserError):
                if self._ranks % (tp * pp * cp) == 0:
                    config, layout = self._with(ParallelConfig(tp, pp, cp, ep))
                    if (peak := _peak(self._phases(config, layout))) <= self._usable_bytes:
                        found.append(_sizes(layout) | {"peak_bytes": peak})
        # Experts within a node come first, then few ranks in a replica, then TP before PP before CP.
        return sorted(found, key=lambda f: (f["ep"] > node, f["tp"] * f["pp"] * f["cp"], f["cp"], f["pp"], f["ep"]))

    def _with(self, parallel: ParallelConfig) -> tuple[Config, Layout]:
        """Return the config with these sizes and their `train.max_tokens`, and its layout.

        Raise UserError if it cannot run.
        """
        config = replace(self.config, parallel=parallel)
        layout = policy_layout(config, self.model, self._ranks, on_gpu=True)
        choose_kernels(config, self.machine, self.model)
        budget = token_budget(config, self.model, layout, self.machine, self._placement)
        return with_max_tokens(config, budget.most), layout

    def _phases(self, config: Config, layout: Layout) -> dict[str, Bytes]:
        """Return the memory of each phase of a run, on the pipeline stage that needs the most in it."""
        model, row, is_shared = self.model, longest_row(config, self.model), self._placement.is_shared
        runtime = {"runtime_estimate": runtime_bytes(is_shared)}
        stages = distinct_stages(config, model, layout)

        def worst_stage(parts: Callable[[int], Bytes]) -> Bytes:
            return max(map(parts, stages), key=lambda stage: sum(stage.values())) | runtime

        update = partial(update_bytes, config, model, layout, row=row)
        phases = {"loading": worst_stage(partial(loading_bytes, config, model, layout)), "update": worst_stage(update)}
        if servers := self.servers:
            weights = {"server_weights": servers.weight_bytes}
            phases["rollout"] = weights | {"cache_of_one_row": servers.row_bytes} | runtime
            phases["push"] = worst_stage(lambda stage: push_bytes(config, model, layout, stage, row, is_shared))
            phases["push"] |= weights if is_shared else {}
        return phases

    @property
    def _ranks(self) -> int:
        return count_ranks(self.config, len(self.machine.gpus)) or 1

    @cached_property
    def _placement(self) -> Placement:
        """Every layout has the same number of ranks, and so the same placement."""
        return place(self.config, len(self.machine.gpus), self._ranks, spread=False)

    @property
    def _usable_bytes(self) -> float:
        return USABLE_GPU_FRACTION * self.machine.gpu_bytes


def _sizes(layout: Layout) -> dict[str, int]:
    return {name: getattr(layout, name) for name in ("tp", "pp", "cp", "ep", "dp")}


def _peak(phases: dict[str, Bytes]) -> int:
    return max(sum(parts.values()) for parts in phases.values())
