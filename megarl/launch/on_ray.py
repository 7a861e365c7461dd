"""`megarl train`: Ray starts the ranks, and this process shows their progress."""

import os
import tempfile
from collections import deque
from collections.abc import Callable
from typing import Any

from megarl.config.schema import Config
from megarl.job import Job
from megarl.launch.preflight import prepare_job
from megarl.launch.ray_cluster import keep_on_loopback, local_ray
from megarl.launch.session import run_session
from megarl.processes import die_with_parent
from megarl.records import Event
from megarl.stop import StopRequest
from megarl.tracking.logs import redirect_output


class Rank:
    """A Ray actor with two threads: one trains, and the other answers the launcher."""

    def __init__(self, job: Job, rank: int) -> None:
        die_with_parent()
        redirect_output(job.folder.log(f"rank-{rank}"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(job.gpus)
        self._job, self._rank = job, rank
        self._stop = StopRequest(is_deferred=True)
        self._events: deque[Event] = deque(maxlen=None if rank == 0 else 0)

    def train(self, store: str, coordinator: Any) -> None:
        from megarl.launch.rank import join_ranks, run_rank

        job, rank = self._job, self._rank
        rendezvous = {"init_method": f"file://{store}", "rank": rank, "world_size": job.layout.ranks}
        join_ranks(job.on_gpu, rank, job.config.cluster.timeout_minutes, **rendezvous)
        run_rank(job, rank, coordinator, self._stop, self._events.append)

    def poll(self, should_stop: bool) -> list[Event]:
        self._stop.is_set = should_stop
        return [self._events.popleft() for _ in range(len(self._events))]


def train_on_ray(config: Config, stop: StopRequest) -> None:
    keep_on_loopback()
    with run_session(prepare_job(config), stop, "launcher") as (job, report):
        _run_ranks(job, stop, report)


def _run_ranks(job: Job, stop: StopRequest, report: Callable[[Event], None]) -> None:
    with tempfile.TemporaryDirectory(prefix="megarl-") as scratch, local_ray(job) as coordinator:
        import ray

        from megarl.rollout.client import ray_result

        actor = ray.remote(Rank).options(num_cpus=0, max_concurrency=2)
        ranks = [actor.remote(job, rank) for rank in range(job.layout.ranks)]
        running = [rank.train.remote(f"{scratch}/store", coordinator) for rank in ranks]
        if coordinator:
            coordinator.open.remote()  # It reads the data while the ranks import Megatron.
        while running:
            ended, running = ray.wait(running, timeout=0.25)
            if ended and running:
                ray.wait(running, num_returns=len(running), timeout=1)  # Let rank 0 report its last events.
            # A stop goes to rank 0, and reaches the others through the loop's own agreement.
            for event in ray_result(ranks[0].poll.remote(stop.is_set)):
                report(event)
            ray_result(ended)
