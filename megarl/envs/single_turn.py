"""One prompt, one response, one reward."""

import asyncio
from typing import Any

from megarl.envs.environment import Sampler
from megarl.records import Episode, Group, Task
from megarl.rewards.pool import RewardPool
from megarl.seeds import derive_seed


class SingleTurn:
    def __init__(self, tokenizer: Any, rewards: RewardPool) -> None:
        self._tokenizer, self._rewards = tokenizer, rewards

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        if task.samples > 1:
            await sampler.prefill(task.prompt_ids)
        episodes = await asyncio.gather(*(self._play(task, sampler, n) for n in range(task.samples)))
        return [Group(episodes, task.problem)]

    async def _play(self, task: Task, sampler: Sampler, sample: int) -> Episode:
        seed = None if task.seed is None else derive_seed(task.seed, sample)
        row = await sampler.generate(task.prompt_ids, task.sampling, seed)
        text = self._tokenizer.decode(row.output_ids.tolist(), skip_special_tokens=True)
        return Episode([row], await self._rewards.score(task.problem, text), text)
