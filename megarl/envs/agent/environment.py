"""The tool-using agent. Each turn may end in one tool call, whose result is added to the next turn's prompt."""

import re
from functools import cached_property
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import ToolError
from megarl.core.records import Messages, Problem
from megarl.envs.agent.prompts import AgentPrompts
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
        self.stop_strings = self._format.stop_strings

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
        call = self._format.parse(text, self.schemas())
        is_attempt = bool(call or re.search(self._format.attempt_pattern, text))
        chat.counts.update(calls=int(is_attempt), valid_calls=0, tool_errors=0)  # A count is logged once it exists.
        if call is None:
            return []
        try:
            result = await self._toolbox.call(call, self._format.arguments_key, chat.counts)
        except ToolError as error:
            chat.counts["tool_errors"] += 1
            result = f"Error: {error}"
        return [{"role": "tool", "content": result}]
