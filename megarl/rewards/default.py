"""The default reward, which leaves a reasoning-gym problem to its task's scorer and grades the rest as mathematics."""

import asyncio
from dataclasses import replace

from megarl.config.schema import RewardConfig
from megarl.core.records import Problem, RewardContext, Score
from megarl.rewards.built_in import for_problem
from megarl.rewards.processes.pool import RewardPool


class DefaultReward:
    """A Scorer with a pool for each kind of problem. reasoning-gym's starts only if such a problem comes."""

    def __init__(self, config: RewardConfig, setting: str) -> None:
        self._config = config
        configs = [config, replace(config, name="reasoning_gym")]
        self._pools = {own.name: RewardPool(own, setting) for own in configs}

    async def check(self) -> None:
        await self._pools["math"].check()

    async def score(self, problem: Problem, response: str, context: RewardContext | None = None) -> Score:
        return await self._pools[for_problem(self._config, problem).name].score(problem, response, context)

    def is_busy(self) -> bool:
        return any(pool.is_busy() for pool in self._pools.values())

    async def close(self) -> None:
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))
