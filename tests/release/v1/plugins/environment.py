"""An environment with episodes of two rows, a further group, counts, and its own start-up check."""

from dataclasses import replace

import numpy as np

from megarl import Environment, Episode, Group, Row, Sampler, Score, Task, UserError


class SecondTry(Environment):
    def __init__(self, config, tokenizer, rewards, context):
        super().__init__(config, tokenizer, rewards, context)
        self.retry_ids = self.tokenizer.encode(self.config.algorithm.kwargs["retry_text"], add_special_tokens=False)

    async def check(self) -> None:
        if len(self.retry_ids) >= self.context:
            raise UserError("algorithm.kwargs.retry_text is longer than the context.")

    async def close(self) -> None:
        self.retry_ids = []

    def max_length(self, longest_prompt: int) -> int:
        return longest_prompt + len(self.retry_ids) + 2 * self.config.rollout.max_new_tokens

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        (group,) = await super().run(task, sampler)
        group = replace(group, counts={"retries": len(group.rows) - len(group.scored)})
        if task.index or not task.is_training:
            return [group]
        short = replace(task.sampling, max_new_tokens=2)
        await sampler.prefill(task.prompt_ids)
        rows = [await sampler.generate(task.prompt_ids, short, seed) for seed in (1, 2)]
        episodes = [Episode([row], Score(float(n), correct=bool(n)), self.decode(row)) for n, row in enumerate(rows)]
        return [group, Group(episodes, task.problem, kind="short", about=0)]

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        first = await super().play(task, sampler, seed)
        if first.score.correct:
            return first
        history = np.concatenate([task.prompt_ids, first.rows[0].output_ids, self.retry_ids])
        sampled = await sampler.generate(history, task.sampling, seed)
        row = Row(sampled.prompt_ids, sampled.output_ids, sampled.logprobs, sampled.truncated, sampled.versions)
        text = self.decode(row)
        return Episode([*first.rows, row], await self.score(task.problem, text), text)
