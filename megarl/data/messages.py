"""Reads whole chats as people store them for supervised training: OpenAI's messages with tool calls, or ShareGPT's."""

import re
from contextlib import suppress
from typing import Any

from megarl.core.errors import UserError
from megarl.core.records import Messages
from megarl.data.fields import is_blank, with_plain_names
from megarl.data.reading.cells import restore_cell
from megarl.data.reading.text import check_characters, parse_json

_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant",
    "model": "assistant", "gpt": "assistant", "function_call": "assistant", "tool": "tool", "function": "tool",
    "observation": "tool", "ipython": "tool",
}  # fmt: skip
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_WEIGHT_FIELDS = ("weight", "loss", "train")  # OpenAI's, ms-swift's and Axolotl's.
_CHAT_AS_TEXT = re.compile(rf"""\[\s*\{{\s*["'](role|content|from["']\s*:\s*["']({"|".join(_ROLES)}))["']""")


def read_messages(value: Any, place: str, is_padded: bool = False) -> Messages | None:
    """Return a chat in the form that chat templates take, or None if the value is no chat.

    An assistant's message has a `weight`, which is 0 if it is not to be trained on. `is_padded` says that the
    file gives each mapping the keys of all the others, filled with nulls, as Parquet does.
    """
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        value = _parsed(value, place)
    if not isinstance(value, list) or not value or not all(isinstance(item, dict) for item in value):
        return None
    return [_message(with_plain_names(item, place), place, is_padded) for item in value]


def read_replies(value: Any, place: str, is_padded: bool) -> Messages | None:
    """Return a response as messages if it starts with the assistant's. Any other is text, which may well be JSON."""
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        with suppress(UserError):
            value = _parsed(value, place)
    items = value if isinstance(value, list) else [value]
    roles = [_ROLES.get(_written_role(item)) if isinstance(item, dict) else None for item in items]
    return read_messages(items, place, is_padded) if roles[:1] == ["assistant"] and all(roles) else None


def read_tools(value: Any, place: str, is_padded: bool = False) -> list[dict[str, Any]]:
    """Return the schemas of a record's tools, which are a list or its JSON."""
    if is_blank(value):
        return []
    tools = _parsed(value, place)
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"{place}: `tools` must be a list of JSON schemas.")
    if is_padded and not isinstance(value, str):
        tools = _without_nulls(tools)
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _written_role(item: dict[str, Any]) -> str:
    return str(item.get("role") or item.get("from")).lower()


def _message(whole: dict[str, Any], place: str, is_padded: bool) -> dict[str, Any]:
    item = _without_nulls(whole) if is_padded else {key: value for key, value in whole.items() if value is not None}
    written = _written_role(item)
    if written not in _ROLES:
        raise UserError(f"{place}: a message's `role` must be system, user, assistant or tool, not {written!r}.")
    content, calls = item.get("content", item.get("value")), item.get("tool_calls", item.get("function_call"))
    if written == "function_call":
        content, calls = "", content
    if not calls and not whole.keys() & {"content", "value"}:
        raise UserError(f"{place}: a message of the {_ROLES[written]} has no `content`.")
    message: dict[str, Any] = {"role": _ROLES[written], "content": _text(content or "", place)}
    message |= {key: item[key] for key in ("name", "tool_call_id") if not is_blank(item.get(key))}
    if message["role"] != "assistant":
        return message
    weight = next((item[key] for key in _WEIGHT_FIELDS if key in item), 1)
    if weight not in (0, 1):
        raise UserError(f"{place}: a message's `weight` must be 0 or 1, not {weight!r}.")
    message["weight"] = int(weight)
    if reasoning := next(filter(None, map(item.get, REASONING_FIELDS)), None):
        message |= dict.fromkeys(REASONING_FIELDS, _text(reasoning, place))  # Templates differ in which they read.
    if calls := not is_blank(calls) and _parsed(calls, place):
        message["tool_calls"] = [_tool_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _text(content: Any, place: str) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    if not isinstance(content, str):
        raise UserError(f"{place}: a message's `content` must be text, or a list of parts that are all text.")
    check_characters(content, "message", place)
    return content


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """Return a call with its arguments as a mapping. Given JSON text, most templates would quote it once more."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{place}: a tool call needs a `name` and `arguments`.")
    arguments = _parsed(function.get("arguments") or {}, place)
    if not isinstance(arguments, dict):
        raise UserError(f"{place}: the `arguments` of {function['name']} must be a JSON object.")
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _parsed(value: Any, place: str) -> Any:
    """Return what a text spells in pandas' notation or in JSON, and any other value as it is."""
    if isinstance(value, str) and isinstance(value := restore_cell(value), str):
        return parse_json(value, place)
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
