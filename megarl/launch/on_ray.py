"""The default launcher. Ray starts the ranks, and this process shows their progress and watches for failures."""

import math
import socket
import tempfile
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megarl.config.schema import Config
from megarl.core.errors import MegarlError, Preempted, ProcessDied, RunError
from megarl.core.records import Event, Notice, Phase
from megarl.core.system.stop import StopRequest, ignore_stop_signals
from megarl.launch.preflight import prepare_job
from megarl.launch.rank_failures import explain_failure, name_rank, reporting_failure
from megarl.launch.reservation import reserve, running_ray
from megarl.launch.session import run_session
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv

if TYPE_CHECKING:
    from megarl.rollout.coordinator import CoordinatorHandle


class Rank:
    """The Ray actor of one trainer rank. One of its two threads trains, and the other answers the launcher's polls."""

    def __init__(self, job: Job, rank: int, driver_env: DriverEnv) -> None:
        self._job, self._rank, self._slot = job, rank, job.placement.ranks[rank]
        machine = job.machines[self._slot.node]
        driver_env.enter(job.folder.log(f"rank-{rank}"), machine.address, machine.gpus)
        ignore_stop_signals()
        self._stop = StopRequest(is_deferred=True)
        self._events: deque[Event] = deque(maxlen=None if rank == 0 else 0)
        self._listener: socket.socket | None = None

    def listen(self) -> tuple[str, int]:
        """Open the port for a rendezvous between machines, and return its address.

        torch's own socket would listen on every interface.
        """
        self._listener = socket.create_server((self._job.machines[0].address, 0), backlog=4096)
        address: tuple[str, int] = self._listener.getsockname()
        return address

    def train(self, rendezvous: str | tuple[str, int], coordinator: "CoordinatorHandle | None") -> None:
        """Join the other ranks and run the loop. `rendezvous` is a file's path on one machine, or rank 0's address."""
        with reporting_failure(self._job, self._rank):
            self._train(rendezvous, coordinator)

    def _train(self, rendezvous: str | tuple[str, int], coordinator: "CoordinatorHandle | None") -> None:
        import torch.distributed as dist

        from megarl.launch.rank import join_ranks, run_rank

        job, device, size = self._job, self._slot.device, self._job.layout.ranks
        if isinstance(rendezvous, str):
            store: dist.Store = dist.FileStore(rendezvous, size)
        else:
            listener = self._listener.detach() if self._listener else None
            store = dist.TCPStore(*rendezvous, size, is_master=listener is not None, master_listen_fd=listener)
        join_ranks(
            job.on_gpu, device, job.config.cluster.timeout_minutes, store=store, rank=self._rank, world_size=size
        )
        run_rank(job, device, coordinator, self._stop, self._events.append)

    def poll(self, should_stop: bool) -> list[Event]:
        """Pass on whether a stop was requested, and return the events since the last call."""
        self._stop.is_set = should_stop
        return [self._events.popleft() for _ in range(len(self._events))]


def train_on_ray(config: Config, stop: StopRequest) -> None:
    """Check the config, start the ranks as Ray actors, and return when the run has finished."""
    with (
        reserve(config) as reservation,
        run_session(prepare_job(config, reservation.machines), stop, "launcher") as (job, report),
        tempfile.TemporaryDirectory(prefix="megarl-") as scratch,
        running_ray(job, reservation) as coordinator,
    ):
        import ray

        actor, driver_env = ray.remote(num_cpus=0, max_concurrency=2)(Rank), DriverEnv.here()
        ranks = [
            actor.options(scheduling_strategy=reservation.nodes[slot.node]).remote(job, rank, driver_env)
            for rank, slot in enumerate(job.placement.ranks)
        ]
        rendezvous = ranks[0].listen.remote() if reservation.machines else f"{scratch}/store"
        _watch(job, ranks, [rank.train.remote(rendezvous, coordinator) for rank in ranks], stop, report)


def _watch(job: Job, ranks: list[Any], runs: list[Any], stop: StopRequest, report: Callable[[Event], None]) -> None:
    """Relay rank 0's events until the ranks' `runs` end. Raise the root cause if a rank fails or hangs."""
    import ray

    from megarl.rollout.ray_calls import ray_result

    running, timeout = runs, 60 * job.config.cluster.timeout_minutes
    deadline = math.inf  # For an update's next progress event. If all ranks hang, no collective times out.
    try:
        while running:
            ended, running = ray.wait(running, timeout=0.25)
            if ended and running:  # Let rank 0 report its last events.
                more, running = ray.wait(running, num_returns=len(running), timeout=1)
                ended += more
            # Only rank 0 is told of a stop. The others learn of it in the loop's next collective check.
            events = ranks[0].poll.remote(stop.is_set)
            if not ray.wait([events], timeout=timeout)[0]:
                raise RunError(f"{name_rank(job, 0)} is stuck: it did not answer within cluster.timeout_minutes.")
            for event in ray_result(events):
                report(event)
                is_updating = isinstance(event, Phase) and event.name == "update"
                deadline = time.monotonic() + 2 * timeout if is_updating else math.inf
            if time.monotonic() > deadline:
                raise RunError(
                    f"{name_rank(job, 0)} is stuck: its update made no progress for twice cluster.timeout_minutes."
                )
            ray_result(ended)
    except MegarlError as error:
        if not error.is_on_all_ranks and not isinstance(error, Preempted):
            error = explain_failure(job, runs) or error
        if stop.is_set and isinstance(error, ProcessDied):  # Exit as preempted, so that the scheduler requeues the job.
            report(Notice(f"while stopping, perhaps before the checkpoint was complete: {error}", warning=True))
            raise Preempted from None
        raise error from None
