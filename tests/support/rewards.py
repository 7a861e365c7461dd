"""Calls rewards: a built-in one in the test's own process, or a file in a pool."""

import asyncio
from functools import cache

from megarl.config.schema import RewardConfig
from megarl.core.records import Problem, RewardContext
from megarl.rewards.built_in import load_built_in
from megarl.rewards.scorer import open_scorer

PROBLEM = Problem("2 + 2?", "4", "sums", {"level": 3}, answer_field="answer", raw_answer=4)


@cache
def _load(name):
    return load_built_in(RewardConfig(name=name))


def built_in_reward(name, response, gold):
    """Return what `reward.name=name` gives a response to a prompt that asks for no particular form of answer."""
    result = _load(name)(Problem("q", gold, "s"), response, RewardContext())
    return result["score"] if isinstance(result, dict) else result


def score_all(path, responses, problem=PROBLEM, context=None, **settings):
    """Return the scores that a pool with this reward file gives the responses."""

    async def run():
        config = RewardConfig(path=path, **{"workers": 1, "timeout_seconds": 60} | settings)
        async with open_scorer(config) as pool:
            return await asyncio.gather(*(pool.score(problem, response, context) for response in responses))

    return asyncio.run(run())
