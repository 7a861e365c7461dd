"""The tool-using agent: a turn ends in one call, whose result opens the next."""

import asyncio
import re
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

from megarl.config.schema import RESEARCH_TOOLS, Config
from megarl.core.errors import ServiceError, ToolError, UserError
from megarl.core.plugins import load_plugin
from megarl.core.records import Messages, Problem
from megarl.core.redaction import redact_secrets
from megarl.envs.agent.prompts import AgentPrompts
from megarl.envs.agent.research.tools import Research
from megarl.envs.agent.tool_calls import ToolCall
from megarl.envs.agent.tools import Tool, episode_counts
from megarl.envs.dialogue import Chat, Dialogue
from megarl.envs.history import ChatFormat
from megarl.rewards.scorer import Scorer


class Agent(Dialogue):
    def __init__(self, config: Config, tokenizer: Any, rewards: Scorer, context: int) -> None:
        super().__init__(config, tokenizer, rewards, context)
        names = config.agent.tools
        self._research = Research(config) if set(names) & set(RESEARCH_TOOLS) else None
        tools = [
            Tool(getattr(self._research, name) if name in RESEARCH_TOOLS else load_plugin("agent.tools", name))
            for name in names
        ]
        self._tools = {tool.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise UserError("agent.tools: two tools have the same name. Rename one.")
        self._prompts = AgentPrompts(config, tokenizer, self.schemas())
        self._format = self._prompts.tool_format
        self.stop_strings = self._format.stop_strings
        self._threads = ThreadPoolExecutor(config.agent.concurrency)

    def schemas(self) -> list[dict[str, Any]]:
        return [tool.schema for tool in self._tools.values()]

    def opening(self, problem: Problem) -> Messages:
        return self._prompts.opening(problem)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return self._prompts.chat_format

    async def check(self) -> None:
        await super().check()
        if self._research:
            await self._research.check()

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._research:
            await self._research.close()

    async def respond(self, chat: Chat) -> Messages:
        text, reasoning = chat.reply, self._response_reader.reasoning
        if reasoning and not self.stop_strings:  # Nothing ends the turn at a call that its reasoning only drafts.
            text = text.split(reasoning.closing, 1)[-1]
        call = self._format.parse(text, self.schemas())
        chat.counts.update(calls=int(bool(call or re.search(self._format.attempt, text))), valid_calls=0, tool_errors=0)
        if call is None:
            return []
        try:
            result = await self._call(call, chat)
        except ToolError as error:
            chat.counts["tool_errors"] += 1
            result = f"Error: {error}"
        return [{"role": "tool", "content": result}]

    async def _call(self, call: ToolCall, chat: Chat) -> str:
        if (tool := self._tools.get(call.name)) is None:
            raise ToolError(f"There is no such tool. The tools are: {', '.join(self._tools)}.")
        if not isinstance(call.arguments, dict):
            raise ToolError(f"`{self._format.arguments_key}` must be a JSON object.")
        arguments, seconds = tool.bind(call.arguments), self.config.agent.tool_seconds
        chat.counts["valid_calls"] += 1
        episode_counts.set(chat.counts)
        try:
            # The built-in tools limit each request themselves, and waiting for a service is not the model's fault.
            async with asyncio.timeout(None if call.name in self.config.agent.tools else seconds):
                return await tool.run(arguments, self._threads)
        except (ToolError, ServiceError):
            raise
        except TimeoutError:
            raise ToolError(f"{tool.name} ran out of time.") from None
        except Exception as error:
            print(redact_secrets(traceback.format_exc()), file=sys.stderr)
            raise ToolError(f"{tool.name} failed with {type(error).__name__}.") from None  # Its text can hold a key.
