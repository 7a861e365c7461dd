"""What an environment is given, and what it gives back."""

import asyncio
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from megarl.config.schema import Config
from megarl.core.prefixes import common_prefix
from megarl.core.records import Episode, Group, Ints, Messages, Problem, Row, Sampling, Score, Task
from megarl.core.seeds import derive_seed
from megarl.data.prompts import templated_prompt
from megarl.envs.failures import episode_or_failure
from megarl.envs.responses import ResponseReader
from megarl.rewards.scorer import Scorer

# The turns of the episode under way. `score` takes only a problem and a text, and finds the rest of its context here.
_episode_rows: ContextVar[list[Row]] = ContextVar("episode_rows")


class Sampler(Protocol):
    """The policy as an environment sees it: token ids in, token ids out."""

    async def prefill(self, prompt_ids: Ints) -> None:
        """Announce a prompt that several samples will share, so that it is computed once."""

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row: ...


class _RecordingSampler:
    """Passes an episode's requests on, and keeps their rows."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.rows: list[Row] = []

    async def prefill(self, prompt_ids: Ints) -> None:
        await self._sampler.prefill(prompt_ids)

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        row = await self._sampler.generate(prompt_ids, sampling, seed)
        self.rows.append(row)
        return row


class Environment:
    """One prompt, one response, one reward. A subclass changes `play`, or `run` to add groups."""

    has_turns = True  # Whether it may sample again after a first response, or stop at a string.

    def __init__(self, config: Config, tokenizer: Any, rewards: Scorer, context: int) -> None:
        self.config, self.tokenizer, self.context = config, tokenizer, context
        self._rewards = rewards

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        """The task's own group comes first. Further groups are trained after all the step's first ones."""
        if task.samples > 1:
            await sampler.prefill(task.prompt_ids)
        seeds = [None if task.seed is None else derive_seed(task.seed, sample) for sample in range(task.samples)]
        return [Group(await asyncio.gather(*(self._play_episode(task, sampler, seed) for seed in seeds)), task.problem)]

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        row = await sampler.generate(task.prompt_ids, task.sampling, seed)
        text = self.decode(row)
        return Episode([row], await self.score(task.problem, text), text)

    def decode(self, row: Row) -> str:
        """Return a row's response as the text that is scored."""
        return self._response_reader.text(row.output_ids, self.config.reward.special_tokens)

    async def score(self, problem: Problem, response: str) -> Score:
        """Score a response with the run's reward, which is also told the prompt and the episode's turns."""
        rows = self._turns_up_to(response, _episode_rows.get([]))
        context = self._response_reader.context(self._prompt_for_reward(problem), rows)
        return await self._scorer_for(problem).score(problem, response, context)

    def max_length(self, longest_prompt: int) -> int:
        """The most tokens in any request with its response."""
        return self.context

    def is_waiting(self) -> bool:
        """Whether something under way outside the engine may lead to another request."""
        return self._rewards.is_busy()

    async def check(self) -> None:
        """Runs once, before any model loads. Raise UserError for what would fail every episode."""

    async def close(self) -> None:
        """Runs when the run ends."""

    async def _play_episode(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        recording = _RecordingSampler(sampler)
        _episode_rows.set(recording.rows)  # Each episode is an asyncio task, with a context of its own.
        return await episode_or_failure(self.play(task, recording, seed))

    def _turns_up_to(self, response: str, rows: list[Row]) -> list[Row]:
        """Return the rows that lead to a response. A plug-in may also sample others beside it, and score each."""
        if len(rows) < 2:
            return rows
        last = next((row for row in reversed(rows) if self.decode(row) == response), rows[-1])
        # A later turn has a longer prompt. Of the responses to one prompt, the one that it goes on from is the turn.
        by_overlap = sorted(
            rows, key=lambda row: common_prefix(np.append(row.prompt_ids, row.output_ids), last.prompt_ids)
        )
        earlier = {len(row.prompt_ids): row for row in by_overlap if len(row.prompt_ids) < len(last.prompt_ids)}
        return [*(earlier[length] for length in sorted(earlier)), last]

    def _scorer_for(self, problem: Problem) -> Scorer:
        """Return the scorer of a problem. An environment may have its own for the follow-up problems it makes."""
        return self._rewards

    def _prompt_for_reward(self, problem: Problem) -> str | Messages:
        return templated_prompt(problem, self.config.data)

    def _ending_turn(self, sampling: Sampling) -> Sampling:
        """Return the sampling for a chat that the environment makes itself, perhaps of a plain prompt."""
        end_of_turn = self._response_reader.end_of_turn
        if end_of_turn is None or end_of_turn in sampling.stop_ids or self.config.rollout.ignore_eos:
            return sampling
        return replace(sampling, stop_ids=(*sampling.stop_ids, end_of_turn))

    @cached_property
    def _response_reader(self) -> ResponseReader:
        return ResponseReader(self.config, self.tokenizer)


class SingleTurn(Environment):
    has_turns = False

    def max_length(self, longest_prompt: int) -> int:
        return min(longest_prompt + self.config.rollout.max_new_tokens, self.context)
