"""RISE: the policy solves problems, then rates some of its own solutions, and is trained on both."""

import asyncio
import random
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from megarl.config.schema import Config
from megarl.core.records import Episode, Group, Messages, Problem, Score, Task
from megarl.core.seeds import derive_seed
from megarl.envs.environment import Environment, Sampler
from megarl.envs.rise.prompts import CritiquePrompts
from megarl.envs.rise.spec import CRITIQUE_REWARD_SETTING, RiseSpec, critique_reward_config
from megarl.envs.verification import VERIFICATION_KIND
from megarl.rewards.scorer import Scorer, make_scorer

_TOO_SHORT_REWARD = -1.0
# The prompt of the current critique. Its problem keeps the original question, which reward files expect.
_critique_prompt: ContextVar[str | Messages] = ContextVar("critique_prompt")


def quota(critiques: int, prompts: int, index: int) -> int:
    """Return how many of a step's `critiques` are of solutions to its prompt number `index`."""
    return critiques // prompts + (index < critiques % prompts)


class Rise(Environment):
    """Adds a follow-up group of critiques for some of a problem's solutions, and in evaluation for all of them.

    A critique is scored like any other response. Its gold answer is the rating that the solution's reward maps to.
    """

    def __init__(self, config: Config, tokenizer: Any, rewards: Scorer, context: int) -> None:
        super().__init__(config, tokenizer, rewards, context)
        reward = critique_reward_config(config)
        self._critique_scorer = make_scorer(reward, setting=CRITIQUE_REWARD_SETTING) if reward else None

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        (solved,) = await super().run(task, sampler)
        rise = self.config.rise
        # A solution has no right rating if its grader failed, or if `rise.ratings` lacks its reward.
        solutions = [pick for pick in enumerate(solved.episodes) if self._right_rating(pick[1]) is not None]
        unrated = len(solved.scored) - len(solutions)
        if task.is_training:
            count = quota(rise.critiques, self.config.rollout.prompts, task.index) if rise.critique else 0
            generator = random.Random(None if task.seed is None else derive_seed(task.seed, "picks"))
            solutions = generator.sample(solutions, min(count, len(solutions)))
        critiques = await asyncio.gather(*(self._critique(task, sampler, *pick) for pick in solutions))
        counts = {"unrated": unrated, "unfit": critiques.count(None)}
        return [replace(solved, counts=counts), *filter(None, critiques)]

    def max_length(self, longest_prompt: int) -> int:
        return RiseSpec(self.config).max_row_tokens(self.context)

    async def score(self, problem: Problem, response: str) -> Score:
        if problem.is_critique and len(response) < self.config.rise.min_characters:
            return Score(_TOO_SHORT_REWARD)
        return await super().score(problem, response)

    def is_waiting(self) -> bool:
        return super().is_waiting() or bool(self._critique_scorer and self._critique_scorer.is_busy())

    async def check(self) -> None:
        if self._critique_scorer:
            await self._critique_scorer.check()

    async def close(self) -> None:
        if self._critique_scorer:
            await self._critique_scorer.close()

    def _scorer_for(self, problem: Problem) -> Scorer:
        return self._critique_scorer if problem.is_critique and self._critique_scorer else self._rewards

    def _prompt_for_reward(self, problem: Problem) -> str | Messages:
        critique_prompt = _critique_prompt.get(None) if problem.is_critique else None
        return critique_prompt or super()._prompt_for_reward(problem)

    def _right_rating(self, solution: Episode) -> float | None:
        """Return the rating that `rise.ratings` maps the solution's reward to, or None if it has no entry."""
        ratings = self.config.rise.ratings
        return next((rating for reward, rating in ratings if reward == solution.score.reward), None)

    async def _critique(self, task: Task, sampler: Sampler, number: int, solution: Episode) -> Group | None:
        """Return the group of critiques of the task's solution `number`, or None if their prompt does not fit."""
        prompt = self._prompts.build(task.problem, solution)
        if prompt is None:
            return None
        _critique_prompt.set(prompt.prompt)
        rating = f"{self._right_rating(solution):.1f}"
        problem = replace(task.problem, answer=rating, raw_answer=None, is_critique=True, gym_entry=None)
        new_tokens = min(self.config.rollout.max_new_tokens, self.context - len(prompt.ids))
        sampling = self._with_end_of_turn(task.sampling) if self.config.rise.chat else task.sampling
        critique_task = replace(
            task,
            problem=problem,
            prompt_ids=prompt.ids,
            samples=task.samples if task.is_training else 1,
            sampling=replace(sampling, max_new_tokens=new_tokens),
            seed=None if task.seed is None else derive_seed(task.seed, "critique", number),
        )
        (group,) = await super().run(critique_task, sampler)
        return replace(
            group,
            problem=replace(problem, prompt=self.tokenizer.decode(prompt.ids.tolist())),  # Saved samples show it.
            kind=VERIFICATION_KIND,
            about=number,
            counts={"shortened": int(prompt.is_shortened)},
        )

    @cached_property
    def _prompts(self) -> CritiquePrompts:
        return CritiquePrompts(self.config, self._response_reader, self.context)
