"""Rehearsing a config on each distinct rank, and summarising the result."""

import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.schema import Config, TeacherConfig
from megarl.models.architecture import Architecture
from megarl.planning.batch_shapes import fullest_batches, longest_row
from megarl.planning.fit import check_servers
from megarl.planning.hardware import choose_kernels
from megarl.planning.job import Job
from megarl.planning.memory import host_bytes, peak_trainer_bytes
from megarl.planning.placement import count_ranks, place
from megarl.planning.plan import planned_machine
from megarl.planning.scoring_models import has_frozen_experts, policy_layout, scoring_model_specs
from megarl.planning.token_budget import token_budget, with_max_tokens

_LINES_SHOWN = 12


def rehearse(
    config: Config, model: Architecture, gpus_per_node: int, microbatches: int | None = None, only: int | None = None
) -> dict[str, Any]:
    """Return the rehearsal's report, as `tools/rehearse.py --json` prints it.

    `only` names the one rank to play, in place of all the distinct ones. This patches torch and Megatron, so call it
    only in a process that uses them for nothing else.
    """
    job, notes = planned_job(config, model, gpus_per_node)

    # torch is slow to import, so a mistake in the config is reported first.
    from .patches import import_trainer
    from .rank import rehearse_rank

    import_trainer()
    ranks, pinned = {}, 0
    for rank in _distinct_ranks(job) if only is None else [only]:
        # Each rank gets a process of its own, since Megatron keeps its groups and buffers in globals.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            ranks[rank], rank_pinned = pool.submit(rehearse_rank, job, rank, microbatches).result()
        pinned = max(pinned, rank_pinned)
    phases = [phase for rank_phases in ranks.values() for phase in rank_phases]
    updates = [phase for phase in phases if phase.name == "update"]
    row, placement = longest_row(config, model), job.placement
    config = with_max_tokens(config, job.token_budget.most)
    return {
        "peak_bytes": max(phase.peak_bytes for phase in phases),
        "planned_bytes": peak_trainer_bytes(config, model, job.layout, row, placement),
        "host_syncs": max(update.own_syncs for update in updates),
        "collectives": max(update.collectives.total() for update in updates),
        "pinned_bytes": pinned,
        "planned_pinned_bytes": host_bytes(config, model, job.layout, placement.is_shared)["offloaded"],
        "layout": {name: getattr(job.layout, name) for name in ("tp", "pp", "cp", "ep", "dp")},
        "longest_row": row,
        "notes": notes,
        "phases": [
            {
                "rank": rank,
                "stage": rank * job.layout.pp // job.layout.ranks,
                "name": phase.name,
                "peak_bytes": phase.peak_bytes,
                "final_bytes": phase.final_bytes,
                "held_at_peak": dict(Counter(phase.held_at_peak).most_common(_LINES_SHOWN)),
                "host_syncs": phase.own_syncs,
                "launches": phase.launches,
                "moved_bytes": phase.moved_bytes,
                "syncs_by_line": dict(phase.syncs),
                "collectives": dict(phase.collectives),
                "collective_bytes": dict(phase.collective_bytes),
            }
            for rank, rank_phases in ranks.items()
            for phase in rank_phases
        ],
    }


def planned_job(config: Config, model: Architecture, gpus: int) -> tuple[Job, list[str]]:
    """Check and place the run as `megarl plan` does. Also return a note on each setting that cannot be rehearsed."""
    machine = planned_machine("H100", gpus)
    layout = policy_layout(config, model, count_ranks(config, gpus), on_gpu=True)
    asked, placement = choose_kernels(config, machine, model), place(config, gpus, layout.ranks, spread=False)
    if placement.servers:
        check_servers(config, model, machine)
    kernels, notes = replace(asked, te=False, fp8_recipe=None), []
    if asked.te:
        notes.append("Rehearsed on Megatron's local layers: Transformer Engine's need a GPU.")
    if asked.fp8_recipe:
        notes.append(f"Rehearsed in bfloat16, without fp8.recipe={asked.fp8_recipe}: FP8 training needs a GPU.")
    if model.experts or has_frozen_experts(config):
        notes.append("Rehearsed with every expert given the same number of tokens.")
    replays = bool(config.train.routing_replay and model.experts)
    train, own_layers = replace(config.train, routing_replay=replays), replace(config.model, layers="local")
    config = replace(config, train=train, model=own_layers)
    config = with_max_tokens(config, token_budget(config, model, layout, machine, placement).most)
    folder, machines = ModelFolder(Path(config.model.path), model, False), (machine,) * config.cluster.nodes
    if config.teacher.url:
        config = replace(config, teacher=TeacherConfig())
        notes.append("Rehearsed without the teacher's server, which takes no memory from the trainer.")
    specs = scoring_model_specs(config, model, layout)
    frozen = {spec.name: ModelFolder(Path(spec.path), spec.architecture, False) for spec in specs if spec.path}
    return Job(config, folder, layout, kernels, machines, placement, {}, None, frozen_models=frozen), notes


def _distinct_ranks(job: Job) -> list[int]:
    """Return the ranks worth rehearsing.

    For each distinct pipeline stage, they are the rank that gathers its weights and the context-parallel rank that
    gathers the most keys.
    """
    layout, firsts = job.layout, dict[object, int]()
    for stage in range(layout.pp):  # Among equal middle stages, the first has the most micro-batches in flight.
        firsts.setdefault((stage == 0, stage == layout.pp - 1, layout.stage_layers[stage :: layout.pp]), stage)
    batches = fullest_batches(job.config, layout, longest_row(job.config, job.model.architecture))
    keys = max((batch.keys for batch in batches), key=max)
    context_ranks = sorted({0, keys.index(max(keys))})
    return [stage * layout.ranks // layout.pp + rank * layout.tp for stage in firsts.values() for rank in context_ranks]
