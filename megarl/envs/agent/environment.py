"""The tool-using agent. Each turn may end in tool calls, whose results are added to the next turn's prompt."""

import asyncio
import re
from functools import cached_property
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import ToolError
from megarl.core.records import Messages, Problem
from megarl.envs.agent.prompts import AgentPrompts
from megarl.envs.agent.tool_calls import ToolCall
from megarl.envs.agent.toolbox import Toolbox
from megarl.envs.dialogue import Chat, Dialogue
from megarl.envs.history import ChatFormat
from megarl.rewards.scorer import Scorer


class Agent(Dialogue):
    """A dialogue that answers each tool call with its result, and ends at the first turn without a call."""

    def __init__(self, config: Config, tokenizer: Any, rewards: Scorer, context: int) -> None:
        super().__init__(config, tokenizer, rewards, context)
        self._toolbox = Toolbox(config)
        self._prompts = AgentPrompts(config, tokenizer, self.schemas())
        self._format = self._prompts.tool_format
        self.stop_strings = self._format.stop_strings if config.agent.parallel_calls == 1 else ()

    def schemas(self) -> list[dict[str, Any]]:
        return self._toolbox.schemas

    def opening(self, problem: Problem) -> Messages:
        return self._prompts.opening(problem)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return self._prompts.chat_format

    async def check(self) -> None:
        await super().check()
        await self._toolbox.check()

    async def close(self) -> None:
        await self._toolbox.close()

    async def respond(self, chat: Chat) -> Messages:
        text, reasoning = chat.reply, self._response_reader.reasoning
        if reasoning and not self.stop_strings:
            # Without a stop string, the turn goes on past a call that is only drafted in the reasoning. Skip it.
            text = text.split(reasoning.closing, 1)[-1]
        calls = self._format.parse_all(text, self.schemas())[1] if self.config.agent.parallel_calls > 1 else []
        if not calls and (call := self._format.parse(text, self.schemas())):
            calls = [call]
        attempts = len(calls) or int(bool(re.search(self._format.attempt_pattern, text)))
        chat.counts.update(calls=attempts, valid_calls=0, tool_errors=0)  # A count is logged once it exists.
        running = [self._result(number, call, chat) for number, call in enumerate(calls, 1)]
        results = await asyncio.gather(*running, return_exceptions=True)  # No call may outlast its turn.
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return [{"role": "tool", "content": result} for result in results]

    async def _result(self, number: int, call: ToolCall, chat: Chat) -> str:
        try:
            if number > self.config.agent.parallel_calls:
                raise ToolError(f"A turn can make at most {self.config.agent.parallel_calls} calls.")
            return await self._toolbox.call(call, self._format.arguments_key, chat.counts)
        except ToolError as error:
            chat.counts["tool_errors"] += 1
            return f"Error: {error}"
