"""The Ray actor beside each engine. It plays the episodes of the prompts that it is sent."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.actor import ActorProxy

from megarl.config.rules import plugin_references
from megarl.core.records import Notice
from megarl.core.system.processes import never_import_torch
from megarl.core.system.stop import ignore_stop_signals, unblock_stop_signals
from megarl.core.tracebacks import contain_exits
from megarl.engines.timed import TimedSampler
from megarl.envs.preview import Prompted
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv
from megarl.rollout.engine_host import EngineHost
from megarl.rollout.engine_setup import engine_gpus
from megarl.rollout.summaries import GroupSummary
from megarl.rollout.task_runner import TaskRunner
from megarl.rollout.tasks import Assignment, task_specs

type WorkerHandle = ActorProxy[RolloutWorker]


class RolloutWorker(EngineHost):
    """Plays and scores the episodes of the prompts that it is sent, and owns the one engine that samples them.

    Call `load_tasks` first, and then `start_engine`.
    """

    def __init__(self, job: Job, number: int, env: DriverEnv, nodes: Sequence[Any] = ()) -> None:
        super().__init__(job, number, env, nodes)
        machine = job.machines[job.placement.servers[number].node]
        env.enter(job.folder.log(f"worker-{number}"), machine.address, engine_gpus(job, number))
        ignore_stop_signals()
        specs = task_specs(job.config)
        if job.engine == "sglang" and not any(plugin_references(spec.config) for spec in specs):
            never_import_torch()
        self._tasks = {spec.name: TaskRunner(job, spec) for spec in specs}
        self._running: set[asyncio.Future[Any]] = set()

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
        environments = [task.environment for task in tasks.values()]
        self._make_engine(max_length, any(task.needs_text for task in tasks.values()), environments)
        self._timed_engine = TimedSampler(self._engine)
        await self._engine.start()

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

    async def _run_one(self, assignment: Assignment) -> list[GroupSummary]:
        sampler = self._timed_engine if assignment.prompt.is_training else self._engine
        return await self._tasks[assignment.task_name].run(assignment.prompt, sampler)

    def _cancel_running(self) -> None:
        for running in self._running:
            running.cancel()
