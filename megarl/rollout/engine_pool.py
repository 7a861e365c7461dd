"""A trainer rank's `EnginePool`. A call for all engines goes through the coordinator, and any other to the worker."""

from pathlib import Path
from typing import TYPE_CHECKING

import ray

from megarl.core.records import GroupAddress
from megarl.core.system.stop import StopRequest
from megarl.engines.pool import BucketOrder, PendingCall
from megarl.rollout.ray_calls import ray_result

if TYPE_CHECKING:
    from megarl.rollout.coordinator import CoordinatorHandle
    from megarl.rollout.worker import WorkerHandle


class RayEnginePool:
    """Implements `EnginePool`, which documents each method."""

    def __init__(self, coordinator: "CoordinatorHandle", stop: StopRequest) -> None:
        self._coordinator, self._stop = coordinator, stop
        self._workers: list[WorkerHandle] = []

    def find_workers(self) -> None:
        """Get the workers' handles, for calls that bypass the coordinator."""
        self._workers = ray_result(self._coordinator.workers.remote())

    def wait_until_ready(self) -> None:
        result_unless_stopped(self._coordinator.wait_for_engines.remote(), self._coordinator, self._stop)

    def join_groups(self, addresses: list[GroupAddress], order: BucketOrder) -> PendingCall:
        return _PendingRayCall(self._coordinator.join_groups.remote(addresses, order))

    def begin_update(self) -> None:
        ray_result(self._coordinator.begin_update.remote())

    def receive(self, version: int) -> PendingCall:
        return _PendingReceive(self._coordinator.receive.remote(version), self._coordinator)

    def load_handle(self, engine: int, tp_rank: int, handle: str, version: int) -> PendingCall:
        return _PendingRayCall(self._workers[engine].load_handle.remote(tp_rank, handle, version))

    def load_adapter(self, folder: Path, version: int) -> None:
        ray_result(self._coordinator.load_adapter.remote(folder, version))

    def end_update(self, version: int) -> None:
        ray_result(self._coordinator.end_update.remote(version))

    def checksums(self) -> list[dict[str, str]]:
        return ray_result(self._coordinator.checksums.remote())

    def scramble(self) -> None:
        ray_result(self._coordinator.scramble.remote())

    def release(self) -> None:
        ray_result(self._coordinator.release.remote())

    def restart(self, even_if_alive: bool) -> None:
        ray_result(self._coordinator.restart_engines.remote(even_if_alive))


def result_unless_stopped[T](call: "ray.ObjectRef[T]", coordinator: "CoordinatorHandle", stop: StopRequest) -> T:
    """Wait for a long call to the coordinator, or raise Preempted if a stop signal arrives first."""
    while not ray.wait([call], timeout=0.2)[0] and not stop.is_set:
        pass
    if stop.is_set:
        coordinator.abandon.remote()  # This wakes the ranks that the signal did not reach.
    stop.check()
    return ray_result(call)


class _PendingRayCall:
    def __init__(self, call: "ray.ObjectRef[None]") -> None:
        self._call = call

    def wait(self) -> None:
        ray_result(self._call)

    def raise_if_failed(self) -> None:
        if ray.wait([self._call], timeout=0.002)[0]:
            self.wait()


class _PendingReceive(_PendingRayCall):
    """On GPUs, a server answers once it has queued a broadcast. It can still die before that broadcast is done."""

    def __init__(self, call: "ray.ObjectRef[None]", coordinator: "CoordinatorHandle") -> None:
        super().__init__(call)
        self._coordinator = coordinator

    def raise_if_failed(self) -> None:
        if ray.wait([self._call], timeout=0.002)[0]:
            self.wait()
            ray_result(self._coordinator.raise_if_lost.remote())
