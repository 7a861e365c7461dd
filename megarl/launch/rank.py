"""What one trainer rank does under either launcher: join the process group, then run the loop."""

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch

from megarl.core.errors import RunError
from megarl.core.records import Event, Notice
from megarl.core.system.stop import StopRequest
from megarl.launch.rank_failures import GPU_MEMORY_ADVICE, host_memory_advice, name_rank
from megarl.planning.fp8 import choose_block_scales, grid_mismatch
from megarl.planning.job import Job
from megarl.platform.device import activate, tune_cpu
from megarl.platform.imports import importing_libraries
from megarl.rollout.sources.choose import open_source
from megarl.rollout.sources.ranks import Ranks
from megarl.trainer.attention_kernel import choose_attention_kernel
from megarl.trainer.collectives import gather_all
from megarl.trainer.head_check import check_head
from megarl.trainer.linear_attention_check import check_linear_attention

if TYPE_CHECKING:
    from megarl.rollout.coordinator import CoordinatorHandle


def run_rank(
    job: Job,
    local_rank: int,
    coordinator: "CoordinatorHandle | None",
    stop: StopRequest,
    report: Callable[[Event], None],
) -> None:
    """Set up this rank's device and Megatron's groups, and run the loop to its end.

    The rank must have called `join_ranks`. `coordinator` is the coordinator actor's handle, or None if the run has no
    engines.
    """
    choose_block_scales(job.config, job.machines[0])
    with importing_libraries():
        device = activate(job.on_gpu, local_rank)
        # These import Megatron, which must find the platform already active.
        from megarl.loop import run_training
        from megarl.models.megatron_model import initialize_groups

    tune_cpu(job.threads(job.placement.max_ranks_per_node()))
    initialize_groups(job.layout, timedelta(minutes=job.config.cluster.timeout_minutes))
    try:
        choose_attention_kernel(job, device, report)
        check_linear_attention(job, device, report)
        check_head(job, device, report)
        if job.placement.servers and (mismatch := grid_mismatch(job.config, job.model.architecture)):
            report(Notice(f"trainer and servers round weights differently: {mismatch}", warning=True))
        ranks = Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size(), gather_all)
        rollouts = open_source(job, coordinator, stop, ranks)
        run_training(job, device, rollouts, stop, report)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            memory, advice = "GPU", GPU_MEMORY_ADVICE
        elif isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            memory, advice = "host", host_memory_advice(job)
        else:
            raise
        rank = name_rank(job, torch.distributed.get_rank())
        raise RunError(f"{rank} ran out of {memory} memory. {advice}\n{error}") from error


def join_ranks(on_gpu: bool, local_rank: int, timeout_minutes: float, **rendezvous: Any) -> None:
    """Initialise the default process group. `rendezvous` is passed to `init_process_group`."""
    if on_gpu:
        torch.cuda.set_device(local_rank)
    # torch sends objects and barriers, Megatron's too, over a group's CPU backend if it has one.
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    torch.distributed.init_process_group(backend, timeout=timedelta(minutes=timeout_minutes), **rendezvous)
