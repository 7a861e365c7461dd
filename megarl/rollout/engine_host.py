"""The half of a rollout worker that holds its engine, and passes the trainer's calls on to it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray

from megarl.core.records import GroupAddress
from megarl.engines.interface import Engine
from megarl.engines.pool import BucketOrder
from megarl.engines.weight_receiver import WeightReceiver
from megarl.envs.environment import Environment
from megarl.planning.job import Job
from megarl.rollout.driver_env import DriverEnv
from megarl.rollout.engine_setup import engine_settings, make_engine
from megarl.rollout.follower_host import run_remote_follower


class EngineHost:
    """Makes engine `number` reachable over Ray. `RolloutWorker` adds the sampling."""

    def __init__(self, job: Job, number: int, env: DriverEnv, nodes: Sequence[Any]) -> None:
        self._job, self._number, self._env = job, number, env
        self._run_follower = partial(run_remote_follower, job, number, env, nodes)
        self._started_engine: Engine | None = None

    @property
    def _engine(self) -> Engine:
        assert self._started_engine, "start_engine() has not run"
        return self._started_engine

    def _make_engine(self, max_length: int, reads_text: bool, environments: Sequence[Environment]) -> None:
        settings = engine_settings(self._job, self._number, max_length, reads_text)
        self._started_engine = make_engine(self._job, replace(settings, run_follower=self._run_follower), environments)
        self._receiver = WeightReceiver(self._engine, settings.tp, 60 * self._job.config.cluster.timeout_minutes)

    @ray.method
    async def restart_engine(self, even_if_alive: bool) -> None:
        """Replace the engine's server if it is lost, or in any case with `even_if_alive`."""
        if even_if_alive or await self._engine.is_lost():
            self._receiver.reset()
            job = self._job
            # Unless it pushes adapters, the trainer pushes all the weights, and model.path may be gone by now.
            model = job.served_base if job.served_lora else job.model.without_weights(job.folder.model_files)
            await self._engine.restart(model)

    # The engine's own methods, which `Engine` and `WeightReceiver` document.

    @ray.method
    async def wait_until_lost(self) -> None:
        await self._engine.wait_until_lost()

    @ray.method
    async def join_groups(self, addresses: list[GroupAddress], rank: int, order: BucketOrder) -> None:
        await self._receiver.join_groups(addresses, rank, order)

    @ray.method
    async def begin_update(self) -> None:
        await self._engine.begin_update()

    @ray.method
    async def receive(self, version: int) -> None:
        await self._receiver.receive(version)

    @ray.method
    async def load_handle(self, tp_rank: int, handle: str, version: int) -> None:
        await self._receiver.load_handle(tp_rank, handle, version)

    @ray.method
    async def load_adapter(self, folder: Path, version: int) -> None:
        await self._engine.load_adapter(folder, version)

    @ray.method
    async def checksums(self) -> dict[str, str]:
        return await self._engine.checksums()

    @ray.method
    async def scramble(self) -> None:
        await self._engine.scramble()
