"""What the agent is told before its first turn: the system prompt, the tools and the examples, all in one format."""

import json
import re
from dataclasses import replace
from types import MethodType
from typing import Any

from megarl.config.schema import RESEARCH_TOOLS, Config
from megarl.core.errors import UserError
from megarl.core.plugins import load_plugin
from megarl.core.records import Messages, Problem
from megarl.data.prompts import as_messages
from megarl.envs.agent.research.tools import Research
from megarl.envs.agent.tool_calls import CLOSING, OPENING, Schemas, ToolCall, as_tool_call
from megarl.envs.agent.tool_formats import FORMATS, choose_tool_format, formats_shown_in, template_tool_format
from megarl.envs.agent.tools import Tool
from megarl.envs.history import ChatFormat

_SYSTEM = (
    "You are a researcher. Look the question up with your tools, and compare several sources before you trust a "
    "claim. {instruction} Once you are sure, give a short final answer between <answer> and </answer>."
)
_WRITTEN_CALL = re.compile(rf"{OPENING}.*?{CLOSING}|\A\s*\{{.*\}}\s*\Z", re.DOTALL)  # In tags, or a whole turn of JSON.


def tool_schemas(config: Config) -> Schemas:
    """Return the schemas of `agent.tools`, without opening the services behind `search` and `visit`."""
    functions = [
        MethodType(getattr(Research, name), Research) if name in RESEARCH_TOOLS else load_plugin("agent.tools", name)
        for name in config.agent.tools
    ]
    return [Tool(function).schema for function in functions]


class AgentPrompts:
    def __init__(self, config: Config, tokenizer: Any, schemas: Schemas) -> None:
        self._config, self._schemas = config, schemas
        self.tool_format = choose_tool_format(config, tokenizer)
        # A template that is given the tools would ask for its own format.
        self._is_templates_format = self.tool_format is template_tool_format(tokenizer)
        self.chat_format = ChatFormat(tokenizer, config, schemas if self._is_templates_format else [])
        self._examples = [self._in_own_format(message) for message in config.agent.examples or []]

    def opening(self, problem: Problem) -> Messages:
        """Return the messages of an episode's first prompt."""
        data, instruction = self._config.data, self.tool_format.instruction
        default = _SYSTEM.format(instruction=instruction).replace("\n ", "\n")
        system, *rest = as_messages(problem, replace(data, system=data.system or default))
        if not self._is_templates_format and self.tool_format not in formats_shown_in(system["content"]):
            system["content"] += f"\n\n{instruction.strip()}"
        if not self.chat_format.takes_tools:
            listed = "\n".join(json.dumps(schema["function"], ensure_ascii=False) for schema in self._schemas)
            system["content"] += f"\n\nYour tools:\n{listed}"
        return [system, *self._examples, *rest]

    def _in_own_format(self, message: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the calls of an example turn, whether it has them in its text or as `tool_calls`."""
        if message["role"] != "assistant":
            return message
        text = _WRITTEN_CALL.sub(lambda found: self._rewrite(found[0]), message["content"])
        calls = [self._write(as_tool_call(call)) for call in message.get("tool_calls") or []]
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": "\n".join(filter(None, [text, *calls]))}

    def _rewrite(self, text: str) -> str:
        for known in FORMATS.values():
            if call := known.parse(text, self._schemas):
                return text if known is self.tool_format else self._write(call)
        return text

    def _write(self, call: ToolCall | None) -> str:
        if call is None or not isinstance(call.arguments, dict):
            raise UserError("agent.examples: each tool call needs a `name`, and its `arguments` as a mapping.")
        return self.tool_format.write(call)
