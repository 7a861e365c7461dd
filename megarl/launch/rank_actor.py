"""The Ray actor in which a trainer rank runs under the default launcher."""

import socket
from collections import deque

import ray

from megarl.core.records import Event
from megarl.core.system.stop import StopRequest, ignore_stop_signals
from megarl.launch.rank_failures import reporting_failure
from megarl.planning.job import Job
from megarl.platform.imports import importing_libraries
from megarl.rollout.coordinator import CoordinatorHandle
from megarl.rollout.driver_env import DriverEnv

# Where the ranks meet: a file's path on one machine, or rank 0's host and port on several.
type Rendezvous = str | tuple[str, int]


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

    @ray.method
    def listen(self) -> Rendezvous:
        """Open the port for a rendezvous between machines, and return its address.

        torch's own socket would listen on every interface.
        """
        self._listener = socket.create_server((self._job.machines[0].address, 0), backlog=4096)
        address: tuple[str, int] = self._listener.getsockname()
        return address

    @ray.method
    def train(self, rendezvous: Rendezvous, coordinator: CoordinatorHandle | None) -> None:
        """Join the other ranks and run the loop."""
        with reporting_failure(self._job, self._rank):
            self._train(rendezvous, coordinator)

    def _train(self, rendezvous: Rendezvous, coordinator: CoordinatorHandle | None) -> None:
        with importing_libraries():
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

    @ray.method
    def poll(self, should_stop: bool) -> list[Event]:
        """Pass on whether a stop was requested, and return the events since the last call."""
        self._stop.is_set = should_stop
        return [self._events.popleft() for _ in range(len(self._events))]
