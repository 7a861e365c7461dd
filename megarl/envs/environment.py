"""The base class of all environments, and the sampler interface that they generate with."""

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

# The rows that the current episode has sampled. `score` takes only a problem and a text, so it finds them here.
_episode_rows: ContextVar[list[Row]] = ContextVar("episode_rows")


class Sampler(Protocol):
    """The policy as an environment sees it. It takes token ids and returns token ids."""

    async def prefill(self, prompt_ids: Ints) -> None:
        """Prefill a prompt that several samples will share, so that they all reuse its KV cache."""

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        """Sample one response to `prompt_ids`, of shape [prompt tokens]. With a seed, the result is reproducible."""


class _RecordingSampler:
    """Forwards one episode's requests to a sampler, and records the rows that come back."""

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
    """Turns a problem into scored episodes. By default an episode is one prompt, one response and one reward.

    A subclass overrides `play` to change an episode, or `run` to add follow-up groups. Each rollout worker has one
    instance, which plays many episodes at once on one event loop.

    Attributes:
        config: The run's resolved config.
        tokenizer: The policy's Hugging Face tokenizer.
        context: The model's context length, in tokens.
    """

    has_turns = True  # Whether it may sample again after the first response, or use stop strings.
    _shares_first_prompt = True  # Whether a task's episodes begin with its `prompt_ids`.

    def __init__(self, config: Config, tokenizer: Any, rewards: Scorer, context: int) -> None:
        self.config, self.tokenizer, self.context = config, tokenizer, context
        self._rewards = rewards

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        """Play `task.samples` episodes concurrently, and return them as one group.

        An override may append follow-up groups, but the task's own group must stay first. Follow-up groups are trained
        after all of the step's primary groups.
        """
        if task.samples > 1 and self._shares_first_prompt:
            await sampler.prefill(task.prompt_ids)
        seeds = [None if task.seed is None else derive_seed(task.seed, sample) for sample in range(task.samples)]
        return [Group(await asyncio.gather(*(self._play_episode(task, sampler, seed) for seed in seeds)), task.problem)]

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        """Play and score one episode. `seed` is None unless the run samples deterministically."""
        row = await sampler.generate(task.prompt_ids, task.sampling, seed)
        text = self.decode(row)
        return Episode([row], await self.score(task.problem, text), text)

    def decode(self, row: Row) -> str:
        """Return a row's response as the text that is scored."""
        return self._response_reader.text(row.output_ids, self.config.reward.special_tokens)

    async def score(self, problem: Problem, response: str) -> Score:
        """Score a response with the run's reward. The reward also receives the prompt and the episode's turns."""
        if problem.answer is None and self.config.reward.needs_answers and not self.config.algorithm.uses_rewards:
            return Score(0.0)  # Distillation needs no answers, and grades only the problems that have one.
        rows = self._turns_up_to(response, _episode_rows.get([]))
        context = self._response_reader.context(self._prompt_for_reward(problem), rows)
        return await self._scorer_for(problem).score(problem, response, context)

    def max_length(self, longest_prompt: int) -> int:
        """Return the most tokens that a request and its response can have together. It sizes the engine."""
        return self.context

    def is_waiting(self) -> bool:
        """Return whether work outside the engine, such as a tool call, may still lead to another request.

        With deterministic sampling the local engine waits for such work, so that timing cannot change its batches.
        """
        return self._rewards.is_busy()

    async def check(self) -> None:
        """Raise UserError for anything that would fail every episode. It is called once, before any model loads."""

    async def close(self) -> None:
        """Release the environment's resources. It is called when the run ends."""

    async def _play_episode(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        recording = _RecordingSampler(sampler)
        _episode_rows.set(recording.rows)  # Each episode is an asyncio task, so it has its own value.
        return await episode_or_failure(self.play(task, recording, seed))

    def _turns_up_to(self, response: str, rows: list[Row]) -> list[Row]:
        """Return the turns that lead to a response. A plug-in may also sample and score alternatives."""
        if len(rows) < 2:
            return rows
        last = next((row for row in reversed(rows) if self.decode(row) == response), rows[-1])
        # Earlier turns have shorter prompts. Of several responses to one prompt, keep the one that `last` extends.
        by_overlap = sorted(
            rows, key=lambda row: common_prefix(np.append(row.prompt_ids, row.output_ids), last.prompt_ids)
        )
        earlier = {len(row.prompt_ids): row for row in by_overlap if len(row.prompt_ids) < len(last.prompt_ids)}
        return [*(earlier[length] for length in sorted(earlier)), last]

    def _scorer_for(self, problem: Problem) -> Scorer:
        """Return the scorer of a problem. An environment may have its own for the follow-up problems it makes."""
        return self._rewards

    def _prompt_for_reward(self, problem: Problem) -> str | Messages:
        """Return the prompt that the reward is given, which is the one that the policy saw."""
        return templated_prompt(problem, self.config.data)

    def _with_end_of_turn(self, sampling: Sampling) -> Sampling:
        """Add the chat template's end-of-turn token to the stop tokens.

        A task with a plain-text prompt lacks it, but an environment may still build a chat from that prompt.
        """
        end_of_turn = self._response_reader.end_of_turn
        if end_of_turn is None or end_of_turn in sampling.stop_ids or self.config.rollout.ignore_eos:
            return sampling
        return replace(sampling, stop_ids=(*sampling.stop_ids, end_of_turn))

    @cached_property
    def _response_reader(self) -> ResponseReader:
        return ResponseReader(self.config, self.tokenizer)


class SingleTurn(Environment):
    """The default environment. It samples once an episode, so the engine can be sized for the longest prompt."""

    has_turns = False

    def max_length(self, longest_prompt: int) -> int:
        return min(longest_prompt + self.config.rollout.max_new_tokens, self.context)
