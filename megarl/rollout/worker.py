"""The Ray actor beside each engine. It plays the episodes of the prompts that it is sent, and controls its engine."""

import asyncio
from typing import Any

import ray
from ray.actor import ActorProxy

from megarl.config.rules import plugin_references
from megarl.core.records import GroupAddress, Notice, TensorSpec
from megarl.core.system.processes import never_import_torch
from megarl.core.system.stop import ignore_stop_signals, unblock_stop_signals
from megarl.core.tracebacks import contain_exits
from megarl.engines.interface import Engine
from megarl.engines.timed import TimedSampler
from megarl.envs.preview import Prompted
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv
from megarl.rollout.engine_setup import engine_gpus, engine_settings, make_engine
from megarl.rollout.summaries import GroupSummary
from megarl.rollout.task_runner import TaskRunner
from megarl.rollout.tasks import Assignment, task_specs

type WorkerHandle = ActorProxy[RolloutWorker]


class RolloutWorker:
    """Plays and scores the episodes of the prompts that it is sent, and owns the one engine that samples them.

    It also passes the trainer's weight updates on to that engine. Call `load_tasks` first, and then `start_engine`.
    """

    def __init__(self, job: Job, number: int, env: DriverEnv) -> None:
        self._job, self._number = job, number
        machine = job.machines[job.placement.servers[number].node]
        env.enter(job.folder.log(f"worker-{number}"), machine.address, engine_gpus(job, number))
        ignore_stop_signals()
        specs = task_specs(job.config)
        if job.engine == "sglang" and not any(plugin_references(spec.config) for spec in specs):
            never_import_torch()
        self._tasks = {spec.name: TaskRunner(job, spec) for spec in specs}
        self._running: set[asyncio.Future[Any]] = set()
        self._started_engine: Engine | None = None

    @property
    def _engine(self) -> Engine:
        assert self._started_engine, "start_engine() has not run"
        return self._started_engine

    # Starting and stopping.

    @ray.method
    async def load_tasks(self) -> None:
        """Load each task's environment and reward, so that a mistake in either shows before any model loads."""
        unblock_stop_signals()  # Not in the constructor, which runs on another thread.
        contain_exits()
        for task in self._tasks.values():
            await task.load(check_environment=self._number == 0)

    @ray.method
    async def check_rows(self, task_name: str, rows: list[Prompted]) -> list[Notice]:
        """Check sampled rows of a task's data against its environment and reward."""
        return await self._tasks[task_name].check_rows(rows)

    @ray.method
    async def start_engine(self, longest_prompts: dict[str, int]) -> None:
        """Start an engine whose context suits every task, given the tokens in each task's longest prompt."""
        tasks = self._tasks
        max_length = max(task.environment.max_length(longest_prompts[name]) for name, task in tasks.items())
        settings = engine_settings(self._job, self._number, max_length, any(t.needs_text for t in tasks.values()))
        self._started_engine = make_engine(self._job, settings, [task.environment for task in tasks.values()])
        self._timed_engine = TimedSampler(self._engine)
        await self._engine.start()

    @ray.method
    async def restart_engine(self, even_if_alive: bool) -> None:
        """Replace the engine's server if it is lost, or in any case with `even_if_alive`."""
        if even_if_alive or await self._engine.is_lost():
            # The trainer pushes the weights, and model.path may be gone by now.
            await self._engine.restart(self._job.model.without_weights(self._job.folder.model_files))

    @ray.method
    async def release_or_stop(self) -> None:
        """Free the engine's devices for good. An engine that cannot release its memory is stopped."""
        self._cancel_running()
        try:
            await self._engine.release()
        except Exception:
            await self._engine.stop()

    @ray.method
    async def stop(self) -> None:
        self._cancel_running()
        if self._started_engine:
            await self._started_engine.stop()
        for task in self._tasks.values():
            await task.close()

    # Sampling.

    @ray.method
    async def run(self, assignments: list[Assignment]) -> list[list[GroupSummary]]:
        """Play all the prompts concurrently, and return the groups of each."""
        running = asyncio.gather(*map(self._run_one, assignments))
        self._running.add(running)
        try:
            return await running
        finally:
            self._running.discard(running)

    @ray.method
    async def abandon(self) -> None:
        """Cancel every episode that is running."""
        self._cancel_running()

    @ray.method
    async def pop_busy_seconds(self) -> float:
        """Return the time that the engine has spent on training prompts since the last call, and reset it."""
        return self._timed_engine.pop_busy_seconds()

    # The engine's own methods, which `Engine` documents.

    @ray.method
    async def wait_until_lost(self) -> None:
        await self._engine.wait_until_lost()

    @ray.method
    async def join_group(self, address: GroupAddress, rank: int) -> None:
        await self._engine.join_group(address, rank)

    @ray.method
    async def begin_update(self) -> None:
        await self._engine.begin_update()

    @ray.method
    async def receive(self, group: str, specs: list[TensorSpec], version: int) -> None:
        await self._engine.receive(group, specs, version)

    @ray.method
    async def load_handles(self, handles: list[str], version: int) -> None:
        await self._engine.load_handles(handles, version)

    @ray.method
    async def end_update(self) -> None:
        await self._engine.end_update()

    @ray.method
    async def release(self) -> None:
        await self._engine.release()

    @ray.method
    async def checksums(self) -> dict[str, str]:
        return await self._engine.checksums()

    @ray.method
    async def scramble(self) -> None:
        await self._engine.scramble()

    async def _run_one(self, assignment: Assignment) -> list[GroupSummary]:
        sampler = self._timed_engine if assignment.prompt.is_training else self._engine
        return await self._tasks[assignment.task_name].run(assignment.prompt, sampler)

    def _cancel_running(self) -> None:
        for running in self._running:
            running.cancel()
