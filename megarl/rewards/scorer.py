"""The run's reward, whichever kind it is."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from megarl.config.schema import RewardConfig, RiseConfig
from megarl.core.records import Problem, RewardContext, Score


class Scorer(Protocol):
    async def check(self) -> None:
        """Raise UserError if nothing could be scored."""

    async def score(self, problem: Problem, response: str, context: RewardContext | None = None) -> Score: ...

    def is_busy(self) -> bool: ...

    async def close(self) -> None: ...


def make_scorer(config: RewardConfig, rise: RiseConfig, processes: int = 1) -> Scorer:
    if config.name == "judge" and not config.path:
        from megarl.rewards.judge import Judge

        return Judge(config, processes)
    from megarl.rewards.processes.pool import RewardPool

    return RewardPool(config, rise)


@asynccontextmanager
async def open_scorer(config: RewardConfig, rise: RiseConfig) -> AsyncIterator[Scorer]:
    scorer = make_scorer(config, rise)
    try:
        await scorer.check()
        yield scorer
    finally:
        await scorer.close()
