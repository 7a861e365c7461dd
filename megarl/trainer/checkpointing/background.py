"""Deciding whether a node has room for the copy from which checkpoints are written in the background."""

from collections.abc import Callable

from megarl.core.records import Event, Notice
from megarl.planning.fit import USABLE_HOST_FRACTION
from megarl.planning.job import Job
from megarl.planning.memory import GIB, host_bytes, state_bytes

_CPU_HOST_FRACTION = 0.5  # Without GPUs, the activations and the engines need the rest of a node's memory.


def choose_background(job: Job, has_rollback_copy: bool, report: Callable[[Event], None]) -> bool:
    """Return `checkpoint.background` with `auto` resolved, and warn if the copy that it needs does not fit."""
    config, model, layout = job.config, job.model.architecture, job.layout
    if config.checkpoint.background != "auto":
        return config.checkpoint.background
    host = host_bytes(config, model, layout, job.placement.is_shared, job.on_gpu)
    rank_bytes = host["offloaded"] + host["rollback"] * has_rollback_copy + host["checkpoint"]
    if not job.on_gpu:  # A CPU rank's own weights, gradients and optimizer are in host memory too.
        own = max(sum(state_bytes(model, layout, job.dtype, stage, job.lora).values()) for stage in range(layout.pp))
        rank_bytes += own * (1 + config.algorithm.has_critic)
    needed, available = rank_bytes * job.placement.max_ranks_per_node(), min(m.host_bytes for m in job.machines)
    if needed <= (USABLE_HOST_FRACTION if job.on_gpu else _CPU_HOST_FRACTION) * available:
        return True
    text = (
        "training will wait while checkpoints are written: the copy needed to write them in the background would "
        f"bring a node to {needed / GIB:.0f} of its {available / GIB:.0f} GiB of memory. "
        "Set checkpoint.background=false to accept that."
    )
    report(Notice(text, warning=True))
    return False
