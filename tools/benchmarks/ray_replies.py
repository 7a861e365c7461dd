"""Times what the simulated cluster leaves out: the coordinator's replies to every rank, on real Ray."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from megarl.core.records import RolloutIndex
from megarl.launch.ray_cluster import private_ray


class _Replies:
    """Stands for the coordinator. It holds a rollout's index, and references that another process owns."""

    async def hold(self, rollout: RolloutIndex, groups: list[Any]) -> None:
        self._rollout, self._groups = rollout, groups

    async def rollout(self) -> RolloutIndex:
        return self._rollout

    async def groups(self, numbers: list[int]) -> list[Any]:
        return [self._groups[number] for number in numbers]

    async def cpu_seconds(self) -> float:
        return time.process_time()


class _Owner:
    """Stands for the workers, which put the groups in the object store."""

    async def put(self, count: int) -> list[Any]:
        import ray

        return [ray.put(number) for number in range(count)]


def reply_seconds(rollout: RolloutIndex, ranks: int, replicas: int) -> float:
    """Return the CPU time for giving each rank the rollout, and then references to its replica's groups."""
    # Ray reads the settings that keep it on loopback when it is imported, so this needs a process that has not yet.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_reply_seconds, rollout, ranks, replicas).result()


def _reply_seconds(rollout: RolloutIndex, ranks: int, replicas: int) -> float:
    groups = int(rollout.group.max()) + 1
    shares = [share.tolist() for share in np.array_split(np.arange(groups), replicas)]
    with private_ray("benchmark") as ray:
        owner, coordinator = (ray.remote(actor).options(num_cpus=0).remote() for actor in (_Owner, _Replies))
        ray.get(coordinator.hold.remote(rollout, owner.put.remote(groups)))
        started = ray.get(coordinator.cpu_seconds.remote())
        ray.get([coordinator.rollout.remote() for _ in range(ranks)])
        ray.get([coordinator.groups.remote(shares[rank % replicas]) for rank in range(ranks)])
        return float(ray.get(coordinator.cpu_seconds.remote()) - started)
