"""RISE: the policy solves problems, then rates some of its own solutions, and is trained on both."""

import asyncio
import random
import re
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from megarl.config.schema import Config
from megarl.core.records import Episode, Group, Ints, Messages, Problem, Score, Task
from megarl.core.seeds import derive_seed
from megarl.data.control_tokens import unescape
from megarl.data.prompts import BOXED_SYSTEM
from megarl.envs.environment import Environment, Sampler
from megarl.envs.rise.spec import CRITIQUE_REWARD_SETTING, RiseSpec, critique_reward_config
from megarl.envs.rise.templates import TEMPLATES
from megarl.envs.verification import VERIFICATION_KIND
from megarl.rewards.scorer import Scorer, make_scorer

_PLACES = re.compile(r"\{(question|solution)\}")
_GAP = "\n[...]\n"
_critique_prompt: ContextVar[str | Messages] = ContextVar("critique_prompt")  # Of the solution that is being rated.


def quota(critiques: int, prompts: int, index: int) -> int:
    """How many of its solutions the step's prompt number `index` gives to be rated."""
    return critiques // prompts + (index < critiques % prompts)


class Rise(Environment):
    def __init__(self, config: Config, tokenizer: Any, rewards: Scorer, context: int) -> None:
        super().__init__(config, tokenizer, rewards, context)
        reward = critique_reward_config(config)
        self._critique_scorer = make_scorer(reward, setting=CRITIQUE_REWARD_SETTING) if reward else None

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        (solved,) = await super().run(task, sampler)
        rise = self.config.rise
        # A solution whose grader failed has no reward to be rated against.
        solutions = [pick for pick in enumerate(solved.episodes) if self._rating(pick[1]) is not None]
        unrated = len(solved.scored) - len(solutions)
        if task.is_training:
            count = quota(rise.critiques, self.config.rollout.prompts, task.index) if rise.critique else 0
            picker = random.Random(None if task.seed is None else derive_seed(task.seed, "picks"))
            solutions = picker.sample(solutions, min(count, len(solutions)))
        rated = await asyncio.gather(*(self._rate(task, sampler, *pick) for pick in solutions))
        return [replace(solved, counts={"unrated": unrated, "unfit": rated.count(None)}), *filter(None, rated)]

    def max_length(self, longest_prompt: int) -> int:
        return RiseSpec(self.config).max_row_tokens(self.context)

    async def score(self, problem: Problem, response: str) -> Score:
        if problem.is_critique and len(response) < self.config.rise.min_characters:
            return Score(-1.0)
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

    def _rating(self, solution: Episode) -> float | None:
        ratings = self.config.rise.ratings
        return next((rating for reward, rating in ratings if reward == solution.score.reward), None)

    async def _rate(self, task: Task, sampler: Sampler, number: int, solution: Episode) -> Group | None:
        fitted = self._prompt(task.problem, solution)
        if fitted is None:
            return None
        prompt, ids, is_shortened = fitted
        _critique_prompt.set(prompt)
        problem = replace(task.problem, answer=f"{self._rating(solution):.1f}", raw_answer=None, is_critique=True)
        room = min(self.config.rollout.max_new_tokens, self.context - len(ids))
        sampling = self._ending_turn(task.sampling) if self.config.rise.chat else task.sampling
        rating_task = replace(
            task,
            problem=problem,
            prompt_ids=ids,
            samples=task.samples if task.is_training else 1,
            sampling=replace(sampling, max_new_tokens=room),
            seed=None if task.seed is None else derive_seed(task.seed, "critique", number),
        )
        (group,) = await super().run(rating_task, sampler)
        group = replace(group, problem=replace(problem, prompt=self.tokenizer.decode(ids.tolist())))  # For people.
        return replace(group, kind=VERIFICATION_KIND, about=number, counts={"shortened": int(is_shortened)})

    def _prompt(self, problem: Problem, solution: Episode) -> tuple[str | Messages, Ints, bool] | None:
        """A solution that is too long loses its middle, never its end, which holds the answer that is rated."""
        config, messages = self.config, [] if isinstance(problem.prompt, str) else problem.prompt
        system = next((m["content"] for m in messages if m["role"] == "system"), config.data.system or BOXED_SYSTEM)
        template = config.rise.template
        template = TEMPLATES[template] if isinstance(template, int) else template
        limit = config.data.max_prompt_tokens or self.context - 1
        reader = self._response_reader

        def quoting(text: str) -> str | Messages:
            quoted = {"question": problem.question, "solution": text}
            if not config.rise.chat:  # A plain template keeps its own control tokens. A chat's are all escaped later.
                quoted = {name: reader.encoder.control_tokens.escape(value) for name, value in quoted.items()}
            # In one pass, so that a question which spells {solution} stays as it is.
            content = _PLACES.sub(lambda place: quoted[place[1]], template)
            chat = [{"role": "system", "content": system}, {"role": "user", "content": content}]
            return chat if config.rise.chat else content

        text = reader.text(solution.rows[-1].output_ids)
        text = (text.rpartition(reader.reasoning.closing)[2] if reader.reasoning else text).strip()
        prompt, kept = quoting(text), len(text)
        while len(ids := reader.encoder.encode(prompt)) > limit:
            if not kept:
                return None
            kept = max(min(kept - (len(ids) - limit), kept * 9 // 10), 0)
            prompt = quoting(text[: kept // 2] + _GAP + text[len(text) - (kept - kept // 2) :])
        prompt = unescape(prompt) if isinstance(prompt, str) else prompt
        return (prompt, np.array(ids, np.int32), kept < len(text)) if kept or not text else None
