"""The Ray actor beside each engine. It plays the episodes of the prompts that it is sent."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorProxy

from megarl.config.rules import plugin_references
from megarl.config.tasks import task_specs
from megarl.core.records import Ints, Notice, Row, Sampling
from megarl.core.system.processes import never_import_torch
from megarl.core.system.stop import ignore_stop_signals, unblock_stop_signals
from megarl.core.tracebacks import contain_exits
from megarl.engines.timed import TimedSampler
from megarl.envs.environment import Sampler
from megarl.envs.preview import Prompted
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv
from megarl.rollout.engine_host import EngineHost
from megarl.rollout.engine_setup import engine_gpus
from megarl.rollout.group_sampler import CountedSampler
from megarl.rollout.playing import PlayingPrompts
from megarl.rollout.ray_calls import plain_errors
from megarl.rollout.saving import GroupToSave, save_part
from megarl.rollout.summaries import GroupSummary
from megarl.rollout.task_runner import TaskRunner
from megarl.rollout.tasks import Assignment

type WorkerHandle = ActorProxy[RolloutWorker]


@dataclass(frozen=True)
class Dealt:
    """A prompt on its way to the worker that plays it."""

    ticket: int  # Identifies its result.
    assignment: Assignment
    helpers: list[WorkerHandle] = field(default_factory=list)  # Other workers, whose engines sample some episodes.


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
        if job.engine == "sglang" and not plugin_references(job.config):
            never_import_torch()
        self._tasks = {spec.name: TaskRunner(job, spec) for spec in specs}
        self._playing = PlayingPrompts(self._play_one)

    # Starting and stopping.

    @ray.method
    async def load_tasks(self) -> None:
        """Load each task's environment and reward, so that a mistake in either shows before any model loads."""
        unblock_stop_signals()  # Not in the constructor, which runs on another thread.
        contain_exits()
        for task in self._tasks.values():
            with task.spec.named_in_errors():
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
    async def stop(self) -> None:
        self._playing.abandon()
        if self._started_engine:
            await self._started_engine.stop()
        for task in self._tasks.values():
            await task.close()

    # Sampling.

    @ray.method
    async def play(self, prompts: list[Dealt]) -> None:
        """Begin to play the prompts, all at once. `collect` returns their groups."""
        for dealt in prompts:
            is_training = dealt.assignment.prompt.is_training
            others = [_RemoteSampler(helper, is_training) for helper in dealt.helpers]
            self._playing.start(dealt.ticket, dealt.assignment, [self._sampler(is_training), *others])

    @ray.method
    async def collect(self) -> dict[int, list[GroupSummary]]:
        """Wait until a prompt has finished, and return the groups of all that have, by ticket."""
        return await self._playing.collect()

    @ray.method
    async def wait_for_room(self, capacity: float) -> int:
        """Return the server's load once it is below `capacity`."""
        return await self._playing.load.wait_until_below(capacity)

    @ray.method
    async def abandon(self) -> None:
        """Cancel every episode that is running, and start no more."""
        self._playing.abandon()

    @ray.method
    async def pop_busy_seconds(self) -> float:
        """Return the time that the engine has spent on training prompts since the last call, and reset it."""
        return self._timed_engine.pop_busy_seconds()

    @ray.method
    async def save_part(self, path: Path, groups: list[GroupToSave], weight_version: int) -> list[int]:
        """Write groups that this worker has played to one part of a saved rollout. `saving.py` says more."""
        return await save_part(path, groups, weight_version)

    # Sampling for the episodes of a group that another worker plays.

    @ray.method
    async def prefill(self, prompt_ids: Ints, is_training: bool) -> None:
        await self._playing.track(self._sampler(is_training).prefill(prompt_ids))

    @ray.method
    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None, is_training: bool) -> Row:
        return await self._playing.track(self._sampler(is_training).generate(prompt_ids, sampling, seed))

    # Taking turns on shared devices. Requests stay in flight during the trainer's turn, which is not busy time.

    @ray.method
    async def release(self) -> None:
        self._timed_engine.set_paused(True)
        await self._engine.release()

    @ray.method
    async def end_update(self) -> None:
        await self._engine.end_update()
        self._timed_engine.set_paused(False)

    def _sampler(self, is_training: bool) -> Sampler:
        return CountedSampler(self._timed_engine if is_training else self._engine, self._playing.load)

    async def _play_one(self, assignment: Assignment, sampler: Sampler) -> list[GroupSummary]:
        summaries = await self._tasks[assignment.task_name].run(assignment.prompt, sampler)
        return [replace(summary, worker=self._number) for summary in summaries]


@dataclass(frozen=True)
class _RemoteSampler:
    """Samples on another worker's engine."""

    worker: WorkerHandle
    is_training: bool

    async def prefill(self, prompt_ids: Ints) -> None:
        with plain_errors():
            await self.worker.prefill.remote(prompt_ids, self.is_training)

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        with plain_errors():
            row: Row = await self.worker.generate.remote(prompt_ids, sampling, seed, self.is_training)
        return copy.deepcopy(row)  # Ray's arrays are read-only, and an environment may change its row.
