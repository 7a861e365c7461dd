"""The Ray actor beside each engine. It plays episodes and keeps their tokens out of the coordinator."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray

from megarl.config.rules import plugin_references
from megarl.config.schema import Config
from megarl.core.records import Group, Notice, Task
from megarl.core.seeds import derive_seed
from megarl.core.system.processes import never_import_torch
from megarl.core.system.stop import ignore_stop_signals, unblock_stop_signals
from megarl.core.tracebacks import contain_exits, errors_attributed_to
from megarl.engines.interface import Engine, EngineSettings
from megarl.engines.ports import free_ports
from megarl.engines.timed import TimedSampler
from megarl.envs.dialogue import Dialogue
from megarl.envs.environment import Environment
from megarl.envs.failures import groups_or_failure
from megarl.envs.preview import Prompted, preview_prompts
from megarl.envs.registry import environment_class
from megarl.models.block_fp8 import server_quantization
from megarl.planning.job import Job
from megarl.planning.server_sizing import server_load
from megarl.rewards.scorer import make_scorer
from megarl.rewards.shaping import with_length_penalty
from megarl.rollout.data_checks import check_sample, show_prompt
from megarl.rollout.driver_env import DriverEnv
from megarl.rollout.group_metadata import GroupMetadata, outline_group
from megarl.rollout.metrics import Outcome


@dataclass(frozen=True)
class GroupSummary:
    outcomes: list[Outcome]
    counts: dict[str, int]
    versions: Counter[int]  # Tokens, by the version of the weights that sampled them.
    outline: GroupMetadata | None = None  # None where the group is not trained.
    stored: Any = None  # A reference to the Group in Ray's object store.
    is_informative: bool = False  # Its rewards differ, and not only by length. Dynamic sampling keeps no other.


class RolloutWorker:
    def __init__(self, job: Job, number: int, origin: DriverEnv) -> None:
        seat = job.placement.servers[number]
        machine = job.machines[seat.node]
        self._job, self._number, self._gpus = job, number, machine.gpus[seat.device :][: job.placement.server_tp]
        origin.enter(job.folder.log(f"worker-{number}"), machine.address, self._gpus)
        ignore_stop_signals()
        if job.engine == "sglang" and not plugin_references(job.config):
            never_import_torch()
        self._rewards = make_scorer(job.config.reward, len(job.placement.servers))
        self._running: set[asyncio.Future[Any]] = set()
        self._engine: Engine | None = None
        self._environment: Environment | None = None

    async def prepare(self) -> None:
        """All that comes before a model loads."""
        unblock_stop_signals()  # Here, since the constructor runs on another thread.
        contain_exits()
        rewards_load = asyncio.ensure_future(self._rewards.check())
        await asyncio.sleep(0)
        config, model = self._job.config, self._job.model
        with errors_attributed_to("rollout.environment"):
            kind = environment_class(config.rollout.environment)
            self._environment = kind(config, model.load_tokenizer(), self._rewards, model.architecture.context)
        await rewards_load
        if self._number == 0:
            with errors_attributed_to("rollout.environment"):
                await self._environment.check()

    async def check_rows(self, rows: list[Prompted]) -> list[Notice]:
        """Show the first row's prompt and check all, here where the environment and the reward are loaded."""
        config, environment = self._job.config, self._environment
        assert environment
        dialogue = environment if isinstance(environment, Dialogue) else None
        with errors_attributed_to("rollout.environment"):
            previews = preview_prompts(config, environment.tokenizer, rows, dialogue)
        return [show_prompt(environment.tokenizer, previews[0]), *await check_sample(config, previews, self._rewards)]

    async def start(self, longest_prompt: int) -> None:
        job, rollout, environment = self._job, self._job.config.rollout, self._environment
        assert environment
        fp8, (port, nccl_port) = job.config.fp8, free_ports(2, lane=self._number)
        settings = EngineSettings(
            model=job.model,
            dtype=job.dtype,
            gpus=self._gpus,
            threads=job.threads(math.ceil(rollout.server_count / len(job.machines)) * rollout.tp),
            max_length=environment.max_length(longest_prompt),
            concurrency=job.concurrency,
            deterministic=job.deterministic,
            seed=derive_seed(job.config.run.seed, "server", self._number, job.state.step),
            log=job.folder.log(f"sglang-{self._number}"),
            ports=(port, nccl_port),
            start_seconds=rollout.start_minutes * 60,
            server_args=rollout.server_args,
            reads_text=environment.has_turns or bool(rollout.stop),
            tp=rollout.tp,
            is_shared=job.placement.is_shared,
            quantization=server_quantization(job.model.architecture, fp8.rollout_skip) if fp8.rollout else None,
            hang_seconds=rollout.hang_minutes * 60,
            gpu_bytes=job.machines[0].gpu_bytes,
            load=server_load(job.config, len(job.placement.servers), job.concurrency, bool(job.placement.ranks)),
        )
        if job.engine == "sglang":
            from megarl.engines.sglang.engine import SglangEngine

            self._engine = SglangEngine(settings)
        else:
            from megarl.engines.local.engine import LocalEngine

            in_lockstep = job.deterministic and environment.has_turns and not rollout.max_staleness
            self._engine = LocalEngine(settings, environment.is_waiting if in_lockstep else None)
        self._timed = TimedSampler(self._engine)
        await self._engine.start()

    async def run(self, tasks: list[Task]) -> list[list[GroupSummary]]:
        async def play(task: Task) -> list[GroupSummary]:
            assert self._engine and self._environment
            with errors_attributed_to("rollout.environment"):
                sampler = self._timed if task.is_training else self._engine
                groups = await groups_or_failure(self._environment.run(task, sampler), task)
                if task.is_training:
                    return [summarize_for_training(group, self._job.config) for group in groups]
                return [_summarize(group, for_training=False) for group in groups]

        playing = asyncio.gather(*map(play, tasks))
        self._running.add(playing)
        try:
            return await playing
        finally:
            self._running.discard(playing)

    async def take_seconds(self) -> float:
        return self._timed.take_seconds()

    async def abandon(self) -> None:
        for playing in self._running:
            playing.cancel()

    async def engine(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._engine, method)(*arguments)

    async def vacate(self) -> None:
        """Free the server's devices for good. One that cannot release them is ended."""
        await self.abandon()
        try:
            await self.engine("release")
        except Exception:
            await self.engine("stop")

    async def replace_server(self, even_if_alive: bool) -> None:
        if even_if_alive or await self.engine("is_lost"):
            # Its weights come from the trainer, and model.path may be gone by now.
            await self.engine("start", self._job.model.without_weights(self._job.folder.model_files))

    async def stop(self) -> None:
        await self.abandon()
        if self._engine:
            await self._engine.stop()
        if self._environment:
            await self._environment.close()
        await self._rewards.close()


def summarize_for_training(group: Group, config: Config) -> GroupSummary:
    """Apply the length penalties. They alone never make a group informative, since DAPO filters before them."""
    shaped = with_length_penalty(group, config)
    is_informative = _rewards_differ(group) and _rewards_differ(shaped)
    return replace(_summarize(shaped, for_training=True), is_informative=is_informative)


def _rewards_differ(group: Group) -> bool:
    return len({episode.score.reward for episode in group.scored if episode.rows}) > 1


def _summarize(group: Group, for_training: bool) -> GroupSummary:
    labels = {
        "source": group.problem.source,
        "kind": group.kind,
        "answer": str(group.problem.answer) if group.kind else "",
    }
    outcomes = [Outcome.of(episode.score, episode.rows, counts=episode.counts, **labels) for episode in group.episodes]
    versions: Counter[int] = Counter()
    for row in group.rows:
        if row.versions is not None:
            versions.update(dict(np.transpose(np.unique(row.versions, return_counts=True)).tolist()))
    if not for_training or not group.rows:
        return GroupSummary(outcomes, group.counts, versions, stored=ray.put(group))
    per_row = [
        (number, episode.score.reward or 0.0) for number, episode in enumerate(group.scored) for _ in episode.rows
    ]
    episodes, rewards = zip(*per_row, strict=True)
    return GroupSummary(outcomes, group.counts, versions, outline_group(group.rows, episodes, rewards), ray.put(group))
