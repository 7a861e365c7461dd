"""`torchrun -m megarl train`: the ranks exist already, and rank 0 starts Ray for the rollouts."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from megarl.config.schema import Config
from megarl.job import Job
from megarl.launch.devices import choose_gpus, count_ranks
from megarl.launch.preflight import prepare_job
from megarl.launch.rank import join_ranks, run_rank
from megarl.launch.ray_cluster import NAMESPACE, import_ray, keep_on_loopback, local_ray, signals_kept_from_ray
from megarl.launch.session import run_session
from megarl.records import Event
from megarl.stop import StopRequest
from megarl.tracking.logs import output_to
from megarl.trainer.collectives import is_lead, on_lead

_COORDINATOR = "coordinator"
# Ray's processes, and the servers that they start, would take these for their own rendezvous.
_TORCHRUN_VARIABLES = (
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_",
)  # fmt: skip


def train_on_torchrun(config: Config, stop: StopRequest) -> None:
    ranks, local_rank = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    nodes = ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if nodes == 1:
        keep_on_loopback()
    gpus = choose_gpus(config)
    count_ranks(config, len(gpus), (ranks, nodes))  # Before a rank asks for a GPU that is not there.
    join_ranks(bool(gpus), local_rank, config.cluster.timeout_minutes)
    for name in [name for name in os.environ if name.startswith(_TORCHRUN_VARIABLES)]:
        del os.environ[name]

    with ExitStack() as stack:
        report: Callable[[Event], None] = stop.defer_once_running

        def open_run() -> Job:
            nonlocal report
            job, report = stack.enter_context(run_session(prepare_job(config, (ranks, nodes)), stop, "rank-0"))
            return job

        job = on_lead(open_run)
        if not is_lead():
            stack.enter_context(output_to(job.folder.log(f"rank-{dist.get_rank()}")))
        coordinator = None if config.rollout.replay else _connect(job, stack)
        run_rank(job, local_rank, coordinator, stop, report)
        dist.barrier()
    dist.destroy_process_group()


def _connect(job: Job, stack: ExitStack) -> Any:
    def start() -> tuple[str, str]:
        stack.enter_context(local_ray(job, _COORDINATOR)).open.remote()
        import ray

        return ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"]

    address, token = on_lead(start)
    ray = import_ray(token)
    if not is_lead():
        with signals_kept_from_ray():
            ray.init(address=address, namespace=NAMESPACE, log_to_driver=False)
        stack.callback(ray.shutdown)
    return ray.get_actor(_COORDINATOR)
