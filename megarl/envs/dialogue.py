"""The base class of multi-turn environments. Each of the policy's turns becomes one training row."""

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
from megarl.envs.environment import Sampler
from megarl.envs.history import ChatFormat, History
from megarl.envs.multi_turn import MultiTurn
from megarl.rewards.short_answers import final_answer

_TRUNCATION_MARK = "\n[cut]"
# The current episode's first messages. Calling a plug-in's `opening` again could give other ones, or start a new game.
_shown_opening: ContextVar[Messages] = ContextVar("shown_opening")


@dataclass
class Chat:
    """The state of one episode so far, which `Dialogue.respond` and `Dialogue.grade` receive."""

    problem: Problem
    messages: Messages  # The whole conversation, including `reply`.
    reply: str = ""  # The policy's latest message.
    state: dict[str, Any] = field(default_factory=dict)  # Free for the environment's own use.
    counts: Counter[str] = field(default_factory=Counter)  # Logged as agent/NAME, the mean over episodes.


class Dialogue(MultiTurn):
    """An environment in which the policy and `respond` take turns, within the limits of the config's `agent` section.

    A subclass defines `respond`, and may override `grade`, `opening` and `schemas`. An exception from `respond` or
    `grade` fails only that episode.
    """

    stop_strings: tuple[str, ...] = ()  # Strings that end a turn, besides those of `rollout.stop`.
    _waiting = 0  # The number of `respond` and `grade` calls in progress.

    async def respond(self, chat: Chat) -> Messages:
        """Return the messages that answer `chat.reply`, or an empty list to end the episode.

        It is not called after the last turn that `agent.max_turns` allows.
        """
        raise NotImplementedError

    async def grade(self, chat: Chat) -> Score:
        """Score the finished episode. By default the run's reward scores the policy's last message."""
        return await self.score(chat.problem, chat.reply)

    def opening(self, problem: Problem) -> Messages:
        """Return the messages of an episode's first prompt."""
        return as_messages(problem, self.config.data)

    def opening_ids(self, problem: Problem) -> Ints:
        """Return the token ids of an episode's first prompt."""
        return History(self.chat_format, self.opening(problem)).ids

    def schemas(self) -> list[dict[str, Any]]:
        """Return the tool schemas, in OpenAI's format, that are passed to the chat template."""
        return []

    @cached_property
    def chat_format(self) -> ChatFormat:
        """The chat template, with this environment's tool schemas."""
        return ChatFormat(self.tokenizer, self.config, self.schemas())

    def is_waiting(self) -> bool:
        return self._waiting > 0 or super().is_waiting()

    async def check(self) -> None:
        await super().check()
        if self.config.data.overlong.startswith("cut"):
            raise UserError("A dialogue's prompt cannot be cut. Set data.overlong to drop or error.")
        names = [
            placeholder.name.removeprefix("extra_info.") for placeholder in placeholders(self.config.data.template)
        ]
        length = len(self.opening_ids(Problem("?", "", "", extra_info=dict.fromkeys(names, ""))))
        if length >= self._conversation_limit:
            raise UserError(
                f"The system prompt, tools and examples take {length} tokens. Raise agent.max_context_tokens."
            )

    async def run(self, task: Task, sampler: Sampler) -> list[Group]:
        ids = self.opening_ids(task.problem)
        if len(ids) >= self._conversation_limit:
            score = Score(None, status="error", error=f"a prompt of {len(ids)} tokens fills agent.max_context_tokens")
            return [Group([Episode([], score)] * task.samples, task.problem)]
        return await super().run(replace(task, prompt_ids=ids), sampler)

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        chat, rows = Chat(task.problem, self.opening(task.problem)), list[Row]()
        _shown_opening.set(list(chat.messages))
        async with self._episode_slots:
            try:
                await self._play_turns(chat, rows, task, sampler, seed)
                score = await self._run_user_code(self.grade(chat))
            except ServiceError as error:
                score = Score(None, status="error", error=str(error))
        counts = {"turns": len(rows), "overflowed": 0, "rewritten_tokens": 0, **chat.counts}
        return Episode(rows, score, chat.reply, chat.messages, final_answer(chat.reply), counts)

    async def _play_turns(self, chat: Chat, rows: list[Row], task: Task, sampler: Sampler, seed: int | None) -> None:
        """Alternate between the policy and `respond`, appending each turn to `chat` and `rows`."""
        config, history = self.config, History(self.chat_format, chat.messages)
        for turn in range(1, config.agent.max_turns + 1):
            new_tokens = min(config.rollout.max_new_tokens, self._conversation_limit - len(history.ids))
            if new_tokens < 1:
                chat.counts["overflowed"] = 1
                return
            stop_strings = (*task.sampling.stop_strings, *self.stop_strings)
            sampling = replace(
                self._with_end_of_turn(task.sampling), max_new_tokens=new_tokens, stop_strings=stop_strings
            )
            turn_seed = None if seed is None else derive_seed(seed, turn)
            rows.append(await sampler.generate(history.ids, sampling, turn_seed))
            chat.reply = self._response_reader.cut_after_stop(history.add_reply(rows[-1], sampling.stop_ids))
            chat.messages.append({"role": "assistant", "content": chat.reply})
            if turn == config.agent.max_turns:
                return
            observations = await self._run_user_code(self._observe(chat))
            if not observations:
                return
            chat.messages += observations
            chat.counts["rewritten_tokens"] += history.add_observations(observations)

    async def _observe(self, chat: Chat) -> Messages:
        """Return the messages from `respond`, with secrets redacted and long ones truncated."""
        limit = self.config.agent.max_observation_chars

        def truncate(text: str) -> str:
            if len(text) <= limit:
                return text
            return (text[: max(limit - len(_TRUNCATION_MARK), 0)] + _TRUNCATION_MARK)[:limit]

        return [m | {"content": truncate(redact_secrets(m["content"]))} for m in await self.respond(chat) or []]

    async def _run_user_code[T](self, work: Awaitable[T]) -> T:
        """Await a subclass's method, and turn any exception into a ServiceError, which fails only this episode."""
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
