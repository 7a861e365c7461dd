"""Makes a worker's engine from the job's settings."""

import math
from collections.abc import Sequence

from megarl.checkpoint.model_folder import ModelFolder
from megarl.core.seeds import derive_seed
from megarl.engines.interface import Engine, EngineSettings
from megarl.engines.ports import free_port_block, free_ports
from megarl.envs.environment import Environment
from megarl.models.block_fp8 import server_quantization
from megarl.planning.job import Job
from megarl.planning.server_layout import server_layout
from megarl.planning.server_sizing import server_load
from megarl.platform.imports import import_transformers, importing_libraries


def engine_gpus(job: Job, number: int, node_rank: int = 0) -> tuple[str, ...]:
    """Return the GPUs of engine `number` on one of its nodes, as entries of CUDA_VISIBLE_DEVICES."""
    placement, slot = job.placement, job.placement.servers[number]
    count = placement.server_tp // placement.server_nodes
    return job.machines[slot.node + node_rank].gpus[slot.device : slot.device + count]


def engine_settings(job: Job, number: int, max_length: int, reads_text: bool) -> EngineSettings:
    """Return the settings of engine `number`, with ports that are free now."""
    rollout, fp8, layout = job.config.rollout, job.config.fp8, server_layout(job.config)
    first, nodes = job.placement.servers[number].node, job.placement.server_nodes
    addresses = tuple(machine.address for machine in job.machines[first : first + nodes])
    if nodes > 1 or layout.attention_dp > 1:
        rendezvous_port, *_, http_port = free_port_block(addresses[0], lane=number)
    else:
        http_port, rendezvous_port = free_ports(2, lane=number)
    return EngineSettings(
        model=_served_model(job, number),
        dtype=job.dtype,
        gpus=engine_gpus(job, number),
        threads=job.threads(math.ceil(rollout.server_count * nodes / len(job.machines)) * rollout.tp // nodes),
        max_length=max_length,
        concurrency=job.concurrency,
        deterministic=job.deterministic,
        seed=derive_seed(job.config.run.seed, "server", number, job.state.step),
        log=job.folder.log(f"sglang-{number}"),
        ports=(http_port, rendezvous_port),
        start_seconds=rollout.start_minutes * 60,
        server_args=rollout.server_args,
        reads_text=reads_text,
        tp=rollout.tp,
        is_shared=job.placement.is_shared,
        quantization=server_quantization(job.model.architecture, fp8.rollout_skip) if fp8.rollout else None,
        hang_seconds=rollout.hang_minutes * 60,
        gpu_bytes=job.machines[0].gpu_bytes,
        capability=job.machines[0].capability,
        load=server_load(job.config, len(job.placement.servers), job.concurrency, bool(job.placement.ranks)),
        ep=layout.ep,
        attention_dp=layout.attention_dp,
        addresses=addresses,
        returns_routes=job.config.train.routing_replay and bool(job.placement.ranks),
        returns_masks=job.config.train.sampling_mask and bool(job.placement.ranks),
        lora=job.served_lora,
    )


def _served_model(job: Job, number: int) -> ModelFolder:
    """Return the job's model or, if its config would mislead an engine, a plain copy that waits for a weight sync."""
    if job.served_lora:
        return job.served_base
    if job.model.has_plain_config:
        return job.model
    folder = job.folder.log(f"engine-{number}").with_suffix(".model")
    folder.mkdir(parents=True, exist_ok=True)
    job.model.copy_config_and_tokenizer(folder, None)
    return job.model.without_weights(folder)


def make_engine(job: Job, settings: EngineSettings, environments: Sequence[Environment]) -> Engine:
    """Return the engine that `rollout.engine` selects, not yet started."""
    # Each engine is imported only if it is used: the local one imports torch, which an SGLang worker never loads.
    if job.engine == "sglang":
        from megarl.engines.sglang.engine import SglangEngine

        return SglangEngine(settings)

    import_transformers()
    with importing_libraries():
        from megarl.engines.local.engine import LocalEngine

    # Rounding depends on which requests share a batch. For a repeatable multi-turn run, each batch therefore waits
    # for the rewards and tools that may lead to further requests.
    has_turns = any(environment.has_turns for environment in environments)
    if job.deterministic and has_turns and not job.config.rollout.max_staleness:
        return LocalEngine(settings, lambda: any(environment.is_waiting() for environment in environments))
    return LocalEngine(settings)
