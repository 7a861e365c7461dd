"""Episodes of several turns. Each of the policy's turns is one row."""

import asyncio
import sys
import traceback
from collections import Counter
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from megarl.core.errors import ServiceError, UserError
from megarl.core.placeholders import placeholders
from megarl.core.records import Episode, Group, Ints, Messages, Problem, Row, Score, Task
from megarl.core.redaction import redact_secrets
from megarl.core.seeds import derive_seed
from megarl.data.prompts import as_messages
from megarl.envs.environment import Environment, Sampler
from megarl.envs.history import ChatFormat, History
from megarl.rewards.short_answers import final_answer

_CUT = "\n[cut]"
# Of the episode under way. A plug-in's `opening` may give other messages each time, or start a new game.
_shown_opening: ContextVar[Messages] = ContextVar("shown_opening")


@dataclass
class Chat:
    """One episode so far."""

    problem: Problem
    messages: Messages
    reply: str = ""  # The policy's latest message.
    state: dict[str, Any] = field(default_factory=dict)  # The environment's own.
    counts: Counter[str] = field(default_factory=Counter)  # Logged as agent/NAME, the mean over episodes.


class Dialogue(Environment):
    """A subclass defines `respond` and, unless the run's reward is to score the last reply, `grade`."""

    stop_strings: tuple[str, ...] = ()
    _waiting = 0

    async def respond(self, chat: Chat) -> Messages:
        """The messages that answer `chat.reply`. With none, the episode ends. The last turn gets no answer."""
        raise NotImplementedError

    async def grade(self, chat: Chat) -> Score:
        return await self.score(chat.problem, chat.reply)

    def opening(self, problem: Problem) -> Messages:
        return as_messages(problem, self.config.data)

    def opening_ids(self, problem: Problem) -> Ints:
        """Return the ids of an episode's first prompt."""
        return History(self.chat_format, self.opening(problem)).ids

    def schemas(self) -> list[dict[str, Any]]:
        return []

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.config, self.schemas())

    def max_length(self, longest_prompt: int) -> int:
        return self._limit

    def is_waiting(self) -> bool:
        return self._waiting > 0 or super().is_waiting()

    async def check(self) -> None:
        if (self.config.agent.max_context_tokens or 0) > self.context:
            raise UserError(f"agent.max_context_tokens can be at most {self.context} for this model.")
        if self.config.data.overlong.startswith("cut"):
            raise UserError("A dialogue's prompt cannot be cut. Set data.overlong to drop or error.")
        names = [
            placeholder.name.removeprefix("extra_info.") for placeholder in placeholders(self.config.data.template)
        ]
        length = len(self.opening_ids(Problem("?", "", "", extra_info=dict.fromkeys(names, ""))))
        if length >= self._limit:
            raise UserError(
                f"The system prompt, tools and examples take {length} tokens. Raise agent.max_context_tokens."
            )

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        ids = self.opening_ids(task.problem)
        if len(ids) >= self._limit:
            score = Score(None, status="error", error=f"a prompt of {len(ids)} tokens fills agent.max_context_tokens")
            return [Group([Episode([], score)] * task.samples, task.problem)]
        return await super().run(replace(task, prompt_ids=ids), sampler)

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        chat, rows = Chat(task.problem, self.opening(task.problem)), list[Row]()
        _shown_opening.set(list(chat.messages))
        async with self._slots:
            try:
                await self._converse(chat, rows, task, sampler, seed)
                score = await self._guarded(self.grade(chat))
            except ServiceError as error:
                score = Score(None, status="error", error=str(error))
        counts = {"turns": len(rows), "overflowed": 0, "rewritten_tokens": 0, **chat.counts}
        return Episode(rows, score, chat.reply, chat.messages, final_answer(chat.reply), counts)

    async def _converse(self, chat: Chat, rows: list[Row], task: Task, sampler: Sampler, seed: int | None) -> None:
        config, history = self.config, History(self.chat_format, chat.messages)
        for turn in range(1, config.agent.max_turns + 1):
            room = min(config.rollout.max_new_tokens, self._limit - len(history.ids))
            if room < 1:
                chat.counts["overflowed"] = 1
                return
            stop_strings = (*task.sampling.stop_strings, *self.stop_strings)
            sampling = replace(self._ending_turn(task.sampling), max_new_tokens=room, stop_strings=stop_strings)
            rows.append(
                await sampler.generate(history.ids, sampling, None if seed is None else derive_seed(seed, turn))
            )
            chat.reply = self._response_reader.cut_after_stop(history.add_reply(rows[-1], sampling.stop_ids))
            chat.messages.append({"role": "assistant", "content": chat.reply})
            if turn == config.agent.max_turns or not (answers := await self._guarded(self._observe(chat))):
                return
            chat.messages += answers
            chat.counts["rewritten_tokens"] += history.add_observations(answers)

    async def _observe(self, chat: Chat) -> Messages:
        limit = self.config.agent.max_observation_chars

        def bounded(text: str) -> str:
            return text if len(text) <= limit else (text[: max(limit - len(_CUT), 0)] + _CUT)[:limit]

        return [m | {"content": bounded(redact_secrets(m["content"]))} for m in await self.respond(chat) or []]

    async def _guarded[T](self, work: Awaitable[T]) -> T:
        """Whatever the environment's own code raises fails this episode alone."""
        self._waiting += 1
        try:
            return await work
        except ServiceError as error:
            raise ServiceError(redact_secrets(str(error))) from None
        except Exception as error:
            print(redact_secrets(traceback.format_exc()), file=sys.stderr)
            raise ServiceError(redact_secrets(f"{type(error).__name__}: {error}")[:300]) from None
        finally:
            self._waiting -= 1

    def _turns_up_to(self, response: str, rows: list[Row]) -> list[Row]:
        return rows

    def _prompt_for_reward(self, problem: Problem) -> Messages:
        return _shown_opening.get(None) or self.opening(problem)

    @cached_property
    def _slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.config.agent.concurrency)

    @property
    def _limit(self) -> int:
        return self.config.agent.max_context_tokens or self.context
