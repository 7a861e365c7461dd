"""Builds the agent's first prompt, with its system prompt, tools and examples all in the run's tool-call format."""

import json
import re
from dataclasses import replace
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.records import Messages, Problem
from megarl.data.prompts import as_messages
from megarl.envs.agent.tool_calls import CLOSING, OPENING, Schemas, ToolCall, as_tool_call
from megarl.envs.agent.tool_formats import FORMATS, choose_tool_format, formats_shown_in, template_tool_format
from megarl.envs.history import ChatFormat

_SYSTEM = (
    "You are a researcher. Look the question up with your tools, and compare several sources before you trust a "
    "claim. {instruction} Once you are sure, give a short final answer between <answer> and </answer>."
)
# A call in an example turn: either in tags, or a whole turn of JSON.
_WRITTEN_CALL = re.compile(rf"{OPENING}.*?{CLOSING}|\A\s*\{{.*\}}\s*\Z", re.DOTALL)


class AgentPrompts:
    """Chooses the tool-call format, and builds first prompts that ask for it."""

    def __init__(self, config: Config, tokenizer: Any, schemas: Schemas) -> None:
        self._config, self._schemas = config, schemas
        self.tool_format = choose_tool_format(config, tokenizer)
        # A chat template that is given the tools asks for its own format, so it gets them only if that is the run's.
        self._is_native_format = self.tool_format is template_tool_format(tokenizer)
        self.chat_format = ChatFormat(
            tokenizer, config, schemas if self._is_native_format else [], config.agent.parallel_calls > 1
        )
        self._examples = [self._convert_example(message) for message in config.agent.examples or []]

    def opening(self, problem: Problem) -> Messages:
        """Return the messages of an episode's first prompt."""
        data, instruction = self._config.data, self.tool_format.instruction
        default = _SYSTEM.format(instruction=instruction).replace("\n ", "\n")
        system, *rest = as_messages(problem, replace(data, system=data.system or default))
        if not self._is_native_format and self.tool_format not in formats_shown_in(system["content"]):
            system["content"] += f"\n\n{instruction.strip()}"
        if (most := self._config.agent.parallel_calls) > 1 and not data.system:
            system["content"] += f"\n\nYou can make up to {most} calls in one turn, one after another."
        if not self.chat_format.takes_tools:
            listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in self._schemas)
            system["content"] += f"\n\nYour tools:\n{listed}"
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
