"""Preparing responses for voting: which of them give the same final answer, and how the model rated each."""

import asyncio
from typing import Any

from megarl.config.schema import Config, RewardConfig
from megarl.config.tasks import task_specs
from megarl.core.records import Episode, Group, Problem, RewardContext
from megarl.data.boxed import last_boxed
from megarl.data.prompts import templated_prompt
from megarl.envs.responses import ResponseReader
from megarl.envs.verification import APPROVING_ANSWER, VERIFICATION_KIND, verdicts_by_response
from megarl.evaluation.scores import Response
from megarl.rewards.built_in import MATH_REWARDS, extract_answer, for_problem
from megarl.rewards.scorer import Scorer, open_scorer
from megarl.rewards.short_answers import words


async def read_votes(config: Config, tokenizer: Any, played: list[tuple[str, list[Group]]]) -> list[list[Response]]:
    """Return each problem's graded responses, from its task's name and its groups in `played`.

    A problem's first group holds its responses, and any further groups hold the model's critiques of them.
    """
    async with open_scorer(RewardConfig(workers=config.reward.workers)) as scorer:
        configs = {spec.name: spec.config for spec in task_specs(config)}
        votes = {name: _Votes(own, ResponseReader(own, tokenizer), scorer) for name, own in configs.items()}
        return await asyncio.gather(*(votes[task].of_problem(groups) for task, groups in played))


class _Votes:
    """Sorts responses by their final answer.

    Answers are compared with each other. Comparing them through the gold answer would favour that answer.
    """

    def __init__(self, config: Config, reader: ResponseReader, math_scorer: Scorer) -> None:
        self._config, self._reader, self._math_scorer = config, reader, math_scorer

    async def of_problem(self, groups: list[Group]) -> list[Response]:
        """Return one problem's responses, in which equivalent answers have the same id."""
        solved, ratings = groups[0], verdicts_by_response(groups[1:])
        due = {group.about: str(group.problem.answer) for group in groups[1:] if group.kind == VERIFICATION_KIND}
        distinct: list[str] = []
        responses = []
        for number, episode in enumerate(solved.episodes):
            vote = await self._vote(solved.problem, episode, distinct)
            rating = ratings.get(number)
            if rating and rating.score.reward is not None:
                is_approved = await self._are_equal(last_boxed(rating.text) or "", APPROVING_ANSWER)
                responses.append(Response(episode.score.correct, vote, is_approved, rating.score.correct, due[number]))
            else:
                responses.append(Response(episode.score.correct, vote))
        return responses

    async def _vote(self, problem: Problem, episode: Episode, distinct: list[str]) -> int | None:
        """Return the index of the episode's answer in `distinct`, adding it if it is new, or None without an answer."""
        answer, is_math = self._final_answer(problem, episode)
        if not answer:
            return None
        answer = answer if is_math else " ".join(words(answer)) or answer
        for place, other in enumerate(distinct):
            if answer == other or (is_math and await self._are_equal(answer, other)):
                return place
        distinct.append(answer)
        return len(distinct) - 1

    def _final_answer(self, problem: Problem, episode: Episode) -> tuple[str | None, bool]:
        """Return the answer that the reward read, and whether it is compared as mathematics."""
        reward = for_problem(self._config.reward.deciding_parts[0].config, problem)
        prompt = templated_prompt(problem, self._config.data)
        if episode.answer and last_boxed(episode.text) is None and (reward.path or reward.name != "choice"):
            return episode.answer, False  # The environment itself named the answer, as a dialogue does.
        if reward.path:  # How a reward file treats reasoning is unknown, so the whole response is read.
            return extract_answer(RewardConfig(), problem, episode.text, RewardContext(prompt, reasoning=None)), True
        context = self._reader.context(prompt, episode.rows)
        return extract_answer(reward, problem, episode.text, context), reward.name in MATH_REWARDS

    async def _are_equal(self, answer: str, other: str) -> bool:
        return (await self._math_scorer.score(Problem("", other, ""), f"\\boxed{{{answer}}}")).correct
