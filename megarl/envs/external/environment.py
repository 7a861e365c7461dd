"""Plays an episode by running the user's agent against a URL and a key of its own."""

import asyncio
import contextvars
from dataclasses import replace
from typing import Any

import numpy as np

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.records import Episode, Problem, RewardContext, Row, Score, Task
from megarl.data.prompts import templated_prompt
from megarl.envs.endpoint.formats import ClientFormat
from megarl.envs.endpoint.protocol import ApiError, ChatRequest, Choice
from megarl.envs.endpoint.server import Endpoint
from megarl.envs.endpoint.session import Session
from megarl.envs.environment import Sampler
from megarl.envs.external.agent_process import Crash, Result
from megarl.envs.external.agent_runner import AgentRunner
from megarl.envs.external.hidden_fields import without_answers
from megarl.envs.multi_turn import MultiTurn
from megarl.rewards.results import failed_score
from megarl.rewards.scorer import Scorer
from megarl.rewards.short_answers import final_answer

_NO_CALL = "the agent did not call the model. Its client must use the base URL and the key that it is given"
_NO_ANSWER = (
    "the agent returned text, and the problem has no answer to grade it by. Return a reward, or set reward.path"
)


class _Calls:
    """Passes one episode's calls to its session, within the limits on their number and on the time between them."""

    def __init__(self, session: Session, config: Config, timeout: asyncio.Timeout) -> None:
        self._session, self._config, self._timeout = session, config.agent, timeout
        self._context = contextvars.copy_context()  # It tells the sampler which server has the episode's KV cache.
        self._made, self._is_open = 0, True
        self.in_flight: set[asyncio.Task[list[Choice]]] = set()
        self._reset_timeout()

    async def complete(self, request: ChatRequest) -> list[Choice]:
        self._made += request.n or 1
        if self._made > self._config.max_calls:
            raise ApiError(
                f"An episode may call the model {self._config.max_calls} times (agent.max_calls).", "call_limit"
            )
        call = asyncio.create_task(self._session.complete(request), context=self._context)
        self.in_flight.add(call)
        self._reset_timeout()
        try:
            return await call
        finally:
            self.in_flight.remove(call)
            self._reset_timeout()

    def close(self) -> None:
        self._is_open = False
        for call in self.in_flight:
            call.cancel()

    def _reset_timeout(self) -> None:
        """Time only the agent's own work. The model may be busy with other episodes, or paused for the trainer."""
        if self._is_open and not self._timeout.expired():
            deadline = asyncio.get_running_loop().time() + self._config.idle_seconds
            self._timeout.reschedule(None if self.in_flight else deadline)


class External(MultiTurn):
    """Trains on every call that `agent.function` or `agent.command` makes."""

    _shares_first_prompt = False

    def __init__(self, config: Config, tokenizer: Any, rewards: Scorer, context: int) -> None:
        super().__init__(config, tokenizer, rewards, context)
        self._formats, self._runner = ClientFormat(config, tokenizer), AgentRunner(config)
        self._endpoint = Endpoint("policy")
        self._playing: set[_Calls] = set()
        self._starting: asyncio.Future[Any] | None = None

    def is_waiting(self) -> bool:
        return any(not calls.in_flight for calls in self._playing) or super().is_waiting()

    async def check(self) -> None:
        await super().check()
        await self._start()

    async def close(self) -> None:
        self._runner.close()
        await self._endpoint.stop()

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        await self._start()
        sampling = replace(self._with_end_of_turn(task.sampling), max_new_tokens=self.config.rollout.max_new_tokens)
        session = Session(self._formats, sampler, sampling, seed, self._conversation_limit)
        problem = replace(task.problem, prompt=templated_prompt(task.problem, self.config.data))
        if self.config.agent.command:
            problem = replace(problem, extra_info=without_answers(problem.extra_info or {}, self.config))
        async with self._episode_slots:
            result = await self._run_agent(problem, session)
        rows, text = session.rows, result if isinstance(result, str) else ""
        counts = {"turns": len(rows), "crashed": int(isinstance(result, Crash)), **session.counts}
        score = await self._score(task.problem, result, rows)
        try:
            transcript = self._formats.transcript(session.messages)
        except UserError:  # The model's own template may write calls in a form that megarl cannot.
            transcript = None
        return Episode(rows, score, text, transcript, final_answer(text), counts)

    async def _start(self) -> None:
        self._starting = self._starting or asyncio.gather(self._runner.start(), self._endpoint.start())
        await asyncio.shield(self._starting)

    async def _run_agent(self, problem: Problem, session: Session) -> Result:
        try:
            async with asyncio.timeout(None) as timeout:
                self._playing.add(calls := _Calls(session, self.config, timeout))
                try:
                    with self._endpoint.admitting(calls.complete) as access:
                        result = await self._runner.run(problem, access)
                finally:
                    calls.close()
                    self._playing.remove(calls)
        except TimeoutError:
            result = Crash(
                f"the agent made no call for {self.config.agent.idle_seconds:g} seconds (agent.idle_seconds)"
            )
        if session.sampler_error:
            raise session.sampler_error
        return result

    async def _score(self, problem: Problem, result: Result, rows: list[Row]) -> Score:
        config = self.config
        if isinstance(result, Crash):
            is_rewarded = rows and config.agent.crash_reward is not None
            return Score(config.agent.crash_reward) if is_rewarded else failed_score(result.cause)
        if isinstance(result, Score) and (rows or result.reward is None):
            return result
        if not rows or isinstance(result, Score):
            return failed_score(_NO_CALL)
        if problem.answer is None and config.reward.needs_answers:
            return failed_score(_NO_ANSWER) if config.algorithm.uses_rewards else Score(0.0)
        # The agent's text is no continuation of a prompt, so no reasoning is open at its start.
        response_ids = np.concatenate([row.output_ids for row in rows])
        context = RewardContext(
            self._prompt_for_reward(problem), self._formats.reader.reasoning, len(rows), response_ids
        )
        return await self._rewards.score(problem, result, context)
