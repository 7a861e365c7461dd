"""The Ray actor beside each engine. It plays episodes and keeps their tokens out of the coordinator."""

import asyncio
import os
from dataclasses import dataclass
from typing import Any

import ray

from megarl.envs.environment import Environment
from megarl.envs.rise import Rise
from megarl.errors import UserError
from megarl.job import Job
from megarl.plugins import load_plugin
from megarl.processes import die_with_parent, never_import_torch
from megarl.records import Group, Task
from megarl.rewards.pool import RewardPool
from megarl.rewards.shaping import with_length_penalty
from megarl.rollout.engine import Engine, EngineSettings
from megarl.rollout.outcomes import Outcome
from megarl.rollout.outline import Outline, outline_group
from megarl.seeds import derive_seed
from megarl.tracking.logs import redirect_output


@dataclass(frozen=True)
class GroupSummary:
    outcomes: list[Outcome]
    counts: dict[str, int]
    outline: Outline | None = None  # None where the group is not trained.
    stored: Any = None  # A reference to the Group in Ray's object store.


class RolloutWorker:
    def __init__(self, job: Job, number: int) -> None:
        die_with_parent()
        if job.engine == "sglang" and ":" not in job.config.rollout.environment:
            never_import_torch()
        redirect_output(job.folder.log(f"worker-{number}"))
        self._job, self._number = job, number
        self._gpu = job.gpus[job.layout.ranks + number] if job.on_gpu else None
        os.environ["CUDA_VISIBLE_DEVICES"] = self._gpu or ""
        self._rewards = RewardPool(job.config.reward, job.config.rise)
        self._running: set[asyncio.Future[Any]] = set()
        self._engine: Engine | None = None

    async def prepare(self) -> None:
        """All that comes before a model loads."""
        rewards_load = asyncio.ensure_future(self._rewards.check())
        await asyncio.sleep(0)
        config, model = self._job.config, self._job.model
        name = config.rollout.environment
        kind = {"single_turn": Environment, "rise": Rise}.get(name) or load_plugin("rollout.environment", name)
        if not (isinstance(kind, type) and issubclass(kind, Environment)):
            raise UserError(f"rollout.environment: {name} must be a subclass of megarl.Environment.")
        self._environment = kind(config, model.load_tokenizer(), self._rewards, model.architecture.context)
        await rewards_load

    async def start(self, max_length: int, ports: tuple[int, int]) -> None:
        job, rollout = self._job, self._job.config.rollout
        settings = EngineSettings(
            model=job.model,
            dtype=job.dtype,
            gpu=self._gpu,
            threads=job.threads(rollout.servers),
            max_length=max_length,
            concurrency=job.concurrency,
            deterministic=job.deterministic,
            seed=derive_seed(job.config.run.seed, "server", self._number, job.state.step),
            log=job.folder.log(f"sglang-{self._number}"),
            ports=ports,
            start_seconds=rollout.start_minutes * 60,
            server_args=rollout.server_args,
        )
        if job.engine == "sglang":
            from megarl.rollout.sglang_engine import SglangEngine

            self._engine = SglangEngine(settings)
        else:
            from megarl.rollout.local_engine import LocalEngine

            has_turns = job.deterministic and rollout.environment != "single_turn"
            self._engine = LocalEngine(settings, self._rewards.is_busy if has_turns else None)
        await self._engine.start()

    async def run(self, tasks: list[Task]) -> list[list[GroupSummary]]:
        async def play(task: Task) -> list[GroupSummary]:
            assert self._engine
            groups = await self._environment.run(task, self._engine)
            if task.is_training:
                groups = [with_length_penalty(group, self._job.config) for group in groups]
            return [_summarize(group, task.is_training) for group in groups]

        playing = asyncio.gather(*map(play, tasks))
        self._running.add(playing)
        try:
            return await playing
        finally:
            self._running.discard(playing)

    async def abandon(self) -> None:
        for playing in self._running:
            playing.cancel()

    async def engine(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._engine, method)(*arguments)

    async def stop(self) -> None:
        await self.abandon()
        if self._engine:
            await self._engine.stop()
        self._rewards.close()


def _summarize(group: Group, for_training: bool) -> GroupSummary:
    labels = {
        "source": group.problem.source,
        "kind": group.kind,
        "answer": str(group.problem.answer) if group.kind else "",
    }
    outcomes = [Outcome.of(episode.score, episode.rows, **labels) for episode in group.episodes]
    if not for_training or not group.rows:
        return GroupSummary(outcomes, group.counts, stored=ray.put(group))
    per_row = [
        (number, episode.score.reward or 0.0) for number, episode in enumerate(group.scored) for _ in episode.rows
    ]
    episodes, rewards = zip(*per_row, strict=True)
    return GroupSummary(outcomes, group.counts, outline_group(group.rows, episodes, rewards), ray.put(group))
