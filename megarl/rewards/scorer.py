"""The interface that environments score responses through, and the choice of its implementation."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Protocol

from megarl.config.schema import RewardConfig
from megarl.core.records import Problem, RewardContext, Score


class Scorer(Protocol):
    """Scores responses with one reward: a pool of reward processes, an LLM judge, or a sum of terms."""

    async def check(self) -> None:
        """Raise UserError if the reward cannot score anything, for example because its file does not load."""

    async def score(self, problem: Problem, response: str, context: RewardContext | None = None) -> Score:
        """Return the response's score. A failure is a score whose reward is None, not an exception."""

    def is_busy(self) -> bool:
        """Return whether any response is waiting for its score."""

    async def close(self) -> None:
        """Stop the scorer's processes, and close its connections."""


def make_scorer(config: RewardConfig, servers: int = 1, setting: str = "reward.path") -> Scorer:
    """Return a scorer, which starts its processes or connections when it is first used.

    A run has one scorer for each of its `servers`, and they share a judge's rate limit. `setting` is the config key
    that error messages give for the reward file.
    """
    if config.terms:
        from megarl.rewards.terms import WeightedTerms

        return WeightedTerms(config, servers)
    if config.name == "judge" and not config.path:
        from megarl.rewards.judge import Judge

        return Judge(config, servers)
    if config.name == "math" and not config.path:
        from megarl.rewards.default import DefaultReward

        return DefaultReward(config, setting)
    from megarl.rewards.processes.pool import RewardPool

    return RewardPool(config, setting)


@asynccontextmanager
async def open_scorer(config: RewardConfig, setting: str = "reward.path") -> AsyncIterator[Scorer]:
    """Yield a scorer that has passed its check, and close it afterwards."""
    scorer = make_scorer(config, setting=setting)
    try:
        await scorer.check()
        yield scorer
    finally:
        await scorer.close()


async def check_reward(config: RewardConfig, setting: str = "reward.path") -> None:
    """Load the reward once, in one process, and raise UserError if that fails."""
    async with open_scorer(replace(config, workers=1), setting):
        pass
