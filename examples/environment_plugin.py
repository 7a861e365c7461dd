"""Two environment plug-ins. Use one with rollout.environment=examples/environment_plugin.py:SecondTry"""

from dataclasses import replace

import numpy as np

from megarl import Environment, Episode, Group, Sampler, Task


class SecondTry(Environment):
    """Give a wrong answer one more try. Both turns are trained on the reward of the last."""

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        first = await sampler.generate(task.prompt_ids, task.sampling, seed)
        first_text = self.decode(first)
        score = await self.score(task.problem, first_text)

        # Extend the ids, not the text: tokenizing the text again could give other ids than were sampled.
        feedback = "\nNo. Again:"
        feedback_ids = self.tokenizer.encode(feedback, add_special_tokens=False)
        history = np.concatenate([task.prompt_ids, first.output_ids, feedback_ids])
        if score.correct or len(history) + task.sampling.max_new_tokens > self.context:
            return Episode([first], score, first_text, counts={"retries": 0})

        second = await sampler.generate(history, task.sampling, None if seed is None else seed + 1)
        second_text = self.decode(second)
        score = await self.score(task.problem, second_text)
        return Episode([first, second], score, first_text + feedback + second_text, counts={"retries": 1})


class HintWhenStuck(Environment):
    """If no episode solves a problem, sample a second group whose prompt starts with a hint."""

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        (group,) = await super().run(task, sampler)
        hint = f"Hint: the last digit of the answer is {task.problem.answer[-1]}.\n"
        prompt_ids = np.concatenate([self.tokenizer.encode(hint, add_special_tokens=False), task.prompt_ids])

        is_solved = any(episode.score.correct for episode in group.episodes)
        fits = len(prompt_ids) + task.sampling.max_new_tokens <= self.context
        if is_solved or not fits or not task.is_training:
            return [replace(group, counts={"hints": 0})]

        (hinted,) = await super().run(replace(task, prompt_ids=prompt_ids), sampler)
        return [replace(group, counts={"hints": 1}), replace(hinted, kind="hinted")]
