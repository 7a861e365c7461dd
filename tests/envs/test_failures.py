"""A plug-in's reward that is not finite fails its episode, and says why."""

import asyncio
import math

import numpy as np
import pytest

from megarl import Environment, Episode, Row, Score, Task
from megarl.config.schema import Config
from megarl.core.records import Problem, Sampling
from megarl.envs.failures import groups_or_failure


class Sampler:
    async def prefill(self, prompt_ids):
        pass


@pytest.mark.parametrize("bad", [math.nan, math.inf, np.float32("-inf")])
def test_a_reward_that_is_not_finite_fails_only_its_episode(bad):
    rewards = [1.0, bad, 0.0]

    class Plugin(Environment):
        async def play(self, task, sampler, seed):
            return Episode([Row(task.prompt_ids, np.ones(2, int))], Score(rewards.pop(0), correct=True))

    task = Task(Problem("q", "a", "s"), np.zeros(1, int), 0, 3, Sampling(2), 0)
    (group,) = asyncio.run(groups_or_failure(Plugin(Config(), None, None, 10).run(task, Sampler()), task))
    assert [episode.score.reward for episode in group.scored] == [1, 0] and len(group.rows) == 2
    failed = group.episodes[1].score
    assert (failed.status, failed.correct) == ("error", False)
    assert f"rollout.environment returned the reward {bad}" in failed.error
