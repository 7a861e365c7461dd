"""Converts a client's messages into what the chat template takes, and a sampled reply into a client's message."""

import json
from functools import cached_property
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.records import Messages, ReasoningMarkers, Row
from megarl.core.seeds import derive_seed
from megarl.data.messages import read_messages
from megarl.envs.agent.tool_calls import Schemas, ToolCall
from megarl.envs.agent.tool_formats import (
    SAMPLE_SCHEMAS,
    ToolFormat,
    choose_tool_format,
    uses_native_format,
    with_tool_instructions,
)
from megarl.envs.endpoint.protocol import joined_parts
from megarl.envs.history import ChatFormat, History
from megarl.envs.responses import ResponseReader


class ClientFormat:
    """The conversions for one model. They raise UserError for messages that it cannot be given."""

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.reader = ResponseReader(config, tokenizer)
        schemas = SAMPLE_SCHEMAS if uses_native_format(config, tokenizer) else []
        self._chat = ChatFormat(tokenizer, config, schemas, joins_results=True)
        self._writes_calls = self._chat.takes_tools and "tool_calls" in str(tokenizer.chat_template)
        markers = self.reader.reasoning
        self.has_reasoning = bool(markers and markers.closing in str(tokenizer.chat_template))

    @cached_property
    def tool_format(self) -> ToolFormat:
        return choose_tool_format(self._config, self._tokenizer)

    def begin(self, messages: Messages, tools: Schemas) -> History:
        """Return a new conversation of these messages."""
        opening = self._template_messages(messages)
        if tools and not self._chat.takes_tools:
            system = opening.pop(0) if opening[0]["role"] == "system" else {"role": "system", "content": ""}
            text = with_tool_instructions(system["content"], self.tool_format, tools)
            opening.insert(0, system | {"content": text.lstrip()})
        return History(self._chat.with_schemas(tools), opening)

    def extend(self, history: History, messages: Messages) -> int:
        """Add the messages that follow a sampled reply, and return how many earlier tokens the template rewrote."""
        return history.add_messages(self._chat.control_tokens.escape_messages(self._template_messages(messages)))

    def reply(self, text: str, row: Row, tools: Schemas, seed: int) -> dict[str, Any]:
        """Return a reply's text as a message, with its reasoning and its tool calls apart. `seed` names the calls."""
        message: dict[str, Any] = {"role": "assistant"}
        if markers := self.reader.markers_after(row.prompt_ids):
            opens = markers.is_opened_by_prompt or text.lstrip().startswith(markers.opening)
            if opens or markers.closing in text:
                reasoning, _, text = text.partition(markers.closing)
                message["reasoning_content"] = reasoning.lstrip().removeprefix(markers.opening).strip()
                text = text.lstrip()
        content, calls = self.tool_format.parse_all(text, tools) if tools else (text, [])
        if not calls:
            return message | {"content": text}
        listed = [_client_call(call, derive_seed(seed, number)) for number, call in enumerate(calls)]
        return message | {"content": content.rstrip() or None, "tool_calls": listed}

    def transcript(self, messages: Messages) -> Messages:
        """Return a conversation for people to read, in which each message is a role and a text."""
        converted = _read(messages)
        for message in converted:
            if reasoning := message.get("reasoning_content"):
                markers = self.reader.reasoning or ReasoningMarkers()
                message["content"] = f"{markers.opening}{reasoning}{markers.closing}\n{message['content']}"
        return [{"role": m["role"], "content": self._with_calls_as_text(m)["content"]} for m in converted]

    def _template_messages(self, messages: Messages) -> Messages:
        converted = _read(messages)
        return converted if self._writes_calls else [*map(self._with_calls_as_text, converted)]

    def _with_calls_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = [self.tool_format.write(ToolCall(**call["function"])) for call in message.pop("tool_calls", ())]
        return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _read(messages: Messages) -> Messages:
    if any("role" not in message for message in messages):
        raise UserError("messages: each message needs a `role`.")
    return read_messages([message | {"content": joined_parts(message)} for message in messages], "messages") or []


def _client_call(call: ToolCall, seed: int) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"{seed % 16**9:09x}", "type": "function", "function": function}  # Some templates need 9 characters.
