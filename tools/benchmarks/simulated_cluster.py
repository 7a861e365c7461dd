"""The real coordinator and workers in one process, with simulated servers and without Ray between them."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import numpy as np

from megarl.core.records import Group, Notice, Score
from megarl.engines.timed import TimedSampler
from megarl.envs.environment import Sampler
from megarl.planning.job import Job
from megarl.planning.placement import DeviceSlot
from megarl.rollout import coordinator
from megarl.rollout.group_metadata import GroupMetadata
from megarl.rollout.metrics import Outcome
from megarl.rollout.playing import PlayingPrompts
from megarl.rollout.step_sampler import StoredRollout
from megarl.rollout.summaries import GroupSummary
from megarl.rollout.tasks import Assignment
from megarl.rollout.worker import RolloutWorker
from tools.benchmarks.simulated_server import SimulatedServer

# Takes a prompt's position in the data, and returns the response lengths of each episode's turns.
type Lengths = Callable[[int], list[list[int]]]


class SimulatedWorker(RolloutWorker):
    """A worker with a simulated server. An episode's reward is its prompt's position, and its seed names it."""

    def __init__(self, number: int, job: Job, lengths: Lengths, prompt_tokens: int) -> None:
        self._number, self._lengths, self._prompt_tokens = number, lengths, prompt_tokens
        self.server = SimulatedServer(job.state.step, job.concurrency)
        self._started_engine, self._timed_engine = cast(Any, self.server), TimedSampler(self.server)
        self._playing = PlayingPrompts(self._play_one)

    async def _play_one(self, assignment: Assignment, sampler: Sampler) -> list[GroupSummary]:
        position, task = assignment.position or 0, assignment.prompt
        prompt, versions = np.full(self._prompt_tokens, position, np.int32), Counter[int]()

        async def play(sample: int, turns: list[int]) -> int:
            for length in turns:
                sampling = replace(task.sampling, max_new_tokens=length)
                row = await sampler.generate(prompt, sampling, seed=position * task.samples + sample)
                versions[int(cast(Any, row.versions)[0])] += length
            return sum(turns)

        await sampler.prefill(prompt)
        lengths = np.array(await asyncio.gather(*(play(*episode) for episode in enumerate(self._lengths(position)))))
        order, rewards = np.arange(len(lengths)), np.full(len(lengths), float(position))
        shared = np.where(order, len(prompt), 0)
        metadata = GroupMetadata(prompt, order, rewards, len(prompt) + lengths - 1, lengths, order, shared)
        outcomes = [Outcome(Score(position), [length], truncated=0) for length in lengths.tolist()]
        stored = asyncio.Future[Group]()
        stored.set_result(Group([], task.problem))
        return [GroupSummary(cast(Any, stored), outcomes, {}, versions, metadata, position % 3 > 0, self._number)]


class _Handle:
    """Stands for Ray's handle to a worker, and counts the calls. Nothing has to be loaded or started."""

    def __init__(self, worker: SimulatedWorker, calls: Counter[str]) -> None:
        self._worker, self._calls = worker, calls

    def __getattr__(self, name: str) -> Any:
        async def start_nothing(*_: Any) -> list[Notice]:
            return []

        def remote(*arguments: Any) -> asyncio.Future[Any]:
            self._calls[name] += 1
            is_start_up = name in ("load_tasks", "check_rows", "start_engine")
            return asyncio.ensure_future((start_nothing if is_start_up else getattr(self._worker, name))(*arguments))

        return SimpleNamespace(remote=remote)


@dataclass(frozen=True)
class Turn:
    """The servers' turn in one step."""

    rollout: StoredRollout
    seconds: float  # Simulated.
    busy_seconds: float  # The mean over the servers.


class SimulatedCluster:
    """Servers that take turns with a trainer whose update takes a minute. Use it on a `SimulatedLoop`."""

    def __init__(self, job: Job, servers: int, lengths: Lengths, prompt_tokens: int = 1) -> None:
        placement = replace(job.placement, servers=(DeviceSlot(0, 0),) * servers, is_shared=True)
        config = replace(job.config, rollout=replace(job.config.rollout, engine="sglang"))
        job.folder.path.mkdir(parents=True, exist_ok=True)
        self.calls = Counter[str]()
        self.workers = [SimulatedWorker(number, job, lengths, prompt_tokens) for number in range(servers)]
        handles: list[Any] = [_Handle(worker, self.calls) for worker in self.workers]
        # The actor's constructor sets up a process of its own.
        with mock.patch.multiple(coordinator, ignore_stop_signals=mock.DEFAULT, never_import_torch=mock.DEFAULT):
            job = replace(job, config=config, placement=placement)
            self.coordinator: Any = coordinator.Coordinator(job, handles, mock.Mock())

    async def step(self, step: int, ranks: int = 1) -> Turn:
        """Have every rank ask for a step's rollout, and then give the devices to the trainer and take them back."""
        await self.coordinator.open()
        loop, servers = asyncio.get_running_loop(), [worker.server for worker in self.workers]
        started, busy_before = loop.time(), sum(server.busy_seconds for server in servers)
        rollout, *_ = await asyncio.gather(*(self.coordinator.rollout(step) for _ in range(ranks)))
        await asyncio.gather(*(cast(Any, worker).release() for worker in self.workers))
        busy = (sum(server.busy_seconds for server in servers) - busy_before) / len(servers)
        turn = Turn(rollout, loop.time() - started, busy)
        await asyncio.sleep(60)
        await asyncio.gather(*(cast(Any, worker).end_update() for worker in self.workers))
        return turn
