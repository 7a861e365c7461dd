"""The Ray actor between the trainer ranks and the rollout workers.

It serves each rollout and evaluation to all ranks, passes the trainer's calls on to every engine, and interrupts the
waiting ranks when a server is lost. `StepSampler` decides what is sampled.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorProxy
from ray.exceptions import RayTaskError

from megarl.config.tasks import task_configs
from megarl.core.errors import MegarlError, Preempted, ServerLost
from megarl.core.records import Group, GroupAddress
from megarl.core.system.processes import never_import_torch
from megarl.core.system.stop import ignore_stop_signals
from megarl.engines.pool import BucketOrder
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv
from megarl.rollout.mixture import TaskMixture
from megarl.rollout.ray_calls import start_actor
from megarl.rollout.sources.interface import Evaluation, SourceInfo
from megarl.rollout.step_sampler import StepSampler, StoredRollout
from megarl.rollout.worker import RolloutWorker, WorkerHandle

_MAX_CONCURRENT_CALLS = 100_000  # Every rank, and every episode of a split group, waits in a call of its own.

type CoordinatorHandle = ActorProxy[Coordinator]


def start_coordinator(job: Job, nodes: Sequence[Any], name: str | None = None) -> CoordinatorHandle:
    """Start a worker for each engine, and the coordinator. `nodes` has Ray's scheduling strategy for each machine."""
    env = DriverEnv.here()
    options = {"num_cpus": 0, "max_concurrency": _MAX_CONCURRENT_CALLS}
    workers = [
        start_actor(RolloutWorker, options | {"scheduling_strategy": nodes[slot.node]}, job, number, env, nodes)
        for number, slot in enumerate(job.placement.servers)
    ]
    return start_actor(Coordinator, options | {"name": name, "scheduling_strategy": nodes[0]}, job, workers, env)


class Coordinator:
    """The Ray actor that hands prompts to the workers and relays the trainer's calls to them. Call `open` first."""

    def __init__(self, job: Job, workers: list[WorkerHandle], env: DriverEnv) -> None:
        env.enter(job.folder.log("coordinator"), job.machines[0].address, gpus=())
        ignore_stop_signals()
        if not any(task.curriculum.choose for task in task_configs(job.config)):
            never_import_torch()
        self._job, self._workers = job, workers
        self._shared_calls: dict[str, tuple[int, asyncio.Future[Any]]] = {}  # The newest of each kind, with its step.
        self._receiving: asyncio.Future[list[None]] | None = None  # The engines' part of the current weight update.
        self._interruption: asyncio.Future[MegarlError] = asyncio.Future()

    # Sampling. Every rank makes each of these calls.

    @ray.method
    async def open(self) -> SourceInfo:
        """Load and check the data, the environments and the rewards, and begin to start the engines."""
        return await self._shared_call("open", 0, self._open)

    @ray.method
    async def workers(self) -> list[WorkerHandle]:
        return self._workers

    @ray.method
    async def wait_for_engines(self) -> None:
        await self._unless_interrupted(self._engines_starting)

    @ray.method
    async def rollout(self, step: int) -> StoredRollout:
        self._sampler.sample_ahead(version=step - 1)
        return await self._shared_call("rollout", step, lambda: self._sampler.rollout(step))

    @ray.method
    async def groups(self, numbers: list[int]) -> "list[ray.ObjectRef[Group]]":
        return self._sampler.groups(numbers)

    @ray.method
    async def evaluate(self, step: int) -> Evaluation:
        return await self._shared_call("evaluate", step, self._sampler.evaluate)

    @ray.method
    async def held_out_groups(self) -> "list[tuple[str, list[ray.ObjectRef[Group]]]]":
        """Sample the held-out problems for `megarl eval`, and return the task and the groups of each."""
        return await self._unless_interrupted(asyncio.ensure_future(self._sampler.held_out_groups()))

    @ray.method
    async def abandon(self) -> None:
        """Cancel the running rollout or evaluation, and raise Preempted on every rank that waits for it."""
        if not self._interruption.done():
            self._interruption.set_result(Preempted())
        await asyncio.gather(*(worker.abandon.remote() for worker in self._workers))

    @ray.method
    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop.remote() for worker in self._workers))

    # The engines. `EnginePool` documents these calls.

    @ray.method
    async def join_groups(self, addresses: list[GroupAddress], order: BucketOrder) -> None:
        tp, stored = self._job.placement.server_tp, ray.put(order)  # It is large, so it is serialized only once.
        await asyncio.gather(
            *(w.join_groups.remote(addresses, 1 + n * tp, stored) for n, w in enumerate(self._workers))
        )

    @ray.method
    async def begin_update(self) -> None:
        self._receiving = None
        await _wait_for_all(worker.begin_update.remote() for worker in self._workers)

    @ray.method
    async def receive(self, version: int) -> None:
        # The first error is raised at once, since the other servers may wait in a broadcast until they are replaced.
        self._receiving = self._receiving or asyncio.gather(*(w.receive.remote(version) for w in self._workers))
        await self._receiving

    @ray.method
    async def load_adapter(self, folder: Path, version: int) -> None:
        await _wait_for_all(worker.load_adapter.remote(folder, version) for worker in self._workers)

    @ray.method
    async def raise_if_lost(self) -> None:
        if self._interruption.done() and isinstance(error := self._interruption.result(), ServerLost):
            raise error

    @ray.method
    async def end_update(self, version: int) -> None:
        await _wait_for_all(worker.end_update.remote() for worker in self._workers)
        # Only now do all engines hold `version`. The pushes before the first rollout must not start any sampling.
        if self._job.config.rollout.max_staleness and "rollout" in self._shared_calls:
            self._sampler.sample_ahead(version)

    @ray.method
    async def checksums(self) -> list[dict[str, str]]:
        return await _wait_for_all(worker.checksums.remote() for worker in self._workers)

    @ray.method
    async def scramble(self) -> None:
        await _wait_for_all(worker.scramble.remote() for worker in self._workers)

    @ray.method
    async def release(self) -> None:
        await _wait_for_all(worker.release.remote() for worker in self._workers)

    @ray.method
    async def restart_engines(self, even_if_alive: bool) -> None:
        self._interruption = asyncio.Future()  # The loss of the old servers must not interrupt the wait for these.
        self._watch_engines([worker.restart_engine.remote(even_if_alive) for worker in self._workers])

    async def _open(self) -> SourceInfo:
        job = self._job
        workers_loading = [worker.load_tasks.remote() for worker in self._workers]
        mixture = TaskMixture(job, job.state.task_states)
        self._sampler = StepSampler(job, mixture, self._workers)
        await asyncio.gather(*workers_loading)
        notices = mixture.notices()
        for task in (task for task in mixture.tasks if task.train or task.held_out):
            # The sampled rows are checked on a worker, where the environment and the reward are loaded.
            row_notices = self._workers[0].check_rows.remote(task.spec.name, task.sample_rows())
            file_notices = task.check_files()
            notices += (replace(n, text=task.spec.labelled(n.text)) for n in [*await row_notices, *file_notices])
        longest_prompts = {task.spec.name: task.longest_prompt for task in mixture.tasks}
        self._watch_engines([worker.start_engine.remote(longest_prompts) for worker in self._workers])
        return SourceInfo(mixture.steps, notices)

    def _watch_engines(self, starts: Iterable[Awaitable[None]]) -> None:
        """Once the engines have started, turn the loss of any into an interruption.

        Only the trainer can give a new server its weights, so the ranks that wait here have to return to it.
        """

        async def watch(interruption: asyncio.Future[MegarlError]) -> None:
            try:
                await asyncio.shield(self._engines_starting)
                await asyncio.gather(*(worker.wait_until_lost.remote() for worker in self._workers))
            except RayTaskError as error:
                if isinstance(error.cause, ServerLost) and not interruption.done():
                    interruption.set_result(error.cause)

        self._engines_starting: asyncio.Future[list[None]] = asyncio.gather(*starts)
        self._watching = asyncio.ensure_future(watch(self._interruption))  # asyncio keeps only a weak reference.

    async def _shared_call[T](self, kind: str, step: int, work: Callable[[], Awaitable[T]]) -> T:
        """Start `work` for the first rank that asks, and give its result to every rank that asks for that step."""
        if kind not in self._shared_calls or self._shared_calls[kind][0] != step:
            self._shared_calls[kind] = step, asyncio.ensure_future(work())
        return await self._unless_interrupted(self._shared_calls[kind][1])

    async def _unless_interrupted[T](self, result: asyncio.Future[T]) -> T:
        """Wait for `result`, or raise the interruption. The work goes on either way, so a later call can get it."""
        interruption: asyncio.Future[Any] = self._interruption
        await asyncio.wait([result, interruption], return_when=asyncio.FIRST_COMPLETED)
        if interruption.done():
            raise interruption.result()
        return result.result()


async def _wait_for_all[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Return the results, or raise the first error once all calls have ended, so that none overlaps a restart."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results
