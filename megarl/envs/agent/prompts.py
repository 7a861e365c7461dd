"""Builds the agent's first prompt, with its system prompt, tools and examples all in the run's tool-call format."""

import re
from dataclasses import replace
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.records import Messages, Problem
from megarl.data.prompts import as_messages
from megarl.envs.agent.tool_calls import CLOSING, OPENING, Schemas, ToolCall, as_tool_call
from megarl.envs.agent.tool_formats import FORMATS, choose_tool_format, uses_native_format, with_tool_instructions
from megarl.envs.history import ChatFormat

_SYSTEM = (
    "You are a researcher. Look the question up with your tools, and compare several sources before you trust a "
    "claim. {instruction} Once you are sure, give a short final answer between <answer> and </answer>."
)
_PARALLEL_CALLS = "You can make up to {most} calls in one turn, one after another."
# A call in an example turn: either in tags, or a whole turn of JSON.
_WRITTEN_CALL = re.compile(rf"{OPENING}.*?{CLOSING}|\A\s*\{{.*\}}\s*\Z", re.DOTALL)


class AgentPrompts:
    """Chooses the tool-call format, and builds first prompts that ask for it."""

    def __init__(self, config: Config, tokenizer: Any, schemas: Schemas) -> None:
        self._config, self._schemas = config, schemas
        self.tool_format = choose_tool_format(config, tokenizer)
        self._is_native_format = uses_native_format(config, tokenizer)
        self.chat_format = ChatFormat(
            tokenizer, config, schemas if self._is_native_format else [], joins_results=config.agent.parallel_calls > 1
        )
        self._examples = [self._convert_example(message) for message in config.agent.examples or []]

    def opening(self, problem: Problem) -> Messages:
        """Return the messages of an episode's first prompt."""
        data, most = self._config.data, self._config.agent.parallel_calls
        default = _SYSTEM.format(instruction=self.tool_format.instruction).replace("\n ", "\n")
        system, *rest = as_messages(problem, replace(data, system=data.system or default))
        system["content"] = with_tool_instructions(
            system["content"],
            ask_for=None if self._is_native_format else self.tool_format,
            tools=None if self.chat_format.takes_tools else self._schemas,
            note=_PARALLEL_CALLS.format(most=most) if most > 1 and not data.system else "",
        )
        return [system, *self._examples, *rest]

    def _convert_example(self, message: dict[str, Any]) -> dict[str, Any]:
        """Rewrite an example turn's calls in the run's format, whether they are in its text or in `tool_calls`."""
        if message["role"] != "assistant":
            return message
        text = _WRITTEN_CALL.sub(lambda found: self._convert_call(found[0]), message["content"])
        calls = [self._write(as_tool_call(call)) for call in message.get("tool_calls") or []]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, [text, *calls]))}

    def _convert_call(self, text: str) -> str:
        for known in FORMATS.values():
            if call := known.parse(text, self._schemas):
                return text if known is self.tool_format else self._write(call)
        return text

    def _write(self, call: ToolCall | None) -> str:
        if call is None or not isinstance(call.arguments, dict):
            raise UserError("agent.examples: each tool call needs a `name`, and its `arguments` as a mapping.")
        return self.tool_format.write(call)
