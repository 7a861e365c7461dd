"""Parses one tool call, in each supported format.

transformers' response parser reads the two XML-like formats, and casts each argument to its schema's type. The JSON
formats are parsed here, since that parser rejects a line break within a string and any text after an unclosed call.

SGLang's FunctionCallParser is not used: SGLang is optional, and rewards must not depend on what is installed. It also
imports torch, and drops a call to an unknown tool, which here gets an error message that the model can learn from.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

OPENING, CLOSING = "<tool_call>", "</tool_call>"
BARE_CALL = r'\{\s*"(?:name|type)"\s*:'  # Matches the start of a call in JSON that has no tags around it.
Schemas = list[dict[str, Any]]

_QWEN_CALL = {"open_pattern": r"<function=(?P<name>[^<>\n]+)>", "close": "</function>"}
_QWEN_ARGUMENT = r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_GLM_CALL = {"open_pattern": rf"{OPENING}\s*(?P<name>[\w.-]+)(?=\s*(?:<arg_key>|{CLOSING}))", "close": CLOSING}
_GLM_ARGUMENT = r"<arg_key>\s*(?P<key>[^<>]+?)\s*</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"


@dataclass(frozen=True)
class ToolCall:
    """A call as the model wrote it. Neither the name nor the arguments have been validated."""

    name: str
    arguments: Any  # A mapping, unless the model made a mistake.


def parse_hermes_call(text: str) -> ToolCall | None:
    """Return the last closed Hermes call or, where none is closed, the object after the first opening tag."""
    before, closing, _ = text.rpartition(CLOSING)
    _, opening, body = before.rpartition(OPENING)
    return as_tool_call(_json_or_none(body) if closing and opening else first_object(text.partition(OPENING)[2]))


def parse_llama_call(text: str) -> ToolCall | None:
    """Return the call in a bare JSON object. An object without `parameters` is an answer in JSON, not a call."""
    start = re.search(BARE_CALL, text)
    found = first_object(text[start.start() :]) if start else None
    if not found or not found.keys() & {"parameters", "arguments", "function"}:
        return None
    return as_tool_call({"arguments": found.get("parameters")} | found)


def parse_qwen_call(text: str, schemas: Schemas) -> ToolCall | None:
    """Return the last closed `<function=NAME>`. Qwen3-Coder often leaves out the tags around it."""
    return _parse_tags(text, _QWEN_CALL, _QWEN_ARGUMENT, schemas)


def parse_glm_call(text: str, schemas: Schemas) -> ToolCall | None:
    """Return the last closed call of a name with `<arg_key>` and `<arg_value>` pairs."""
    return _parse_tags(text, _GLM_CALL, _GLM_ARGUMENT, schemas)


def as_tool_call(call: Any) -> ToolCall | None:
    """Return the call that a parsed object describes, also in OpenAI's nested form."""
    if isinstance(call, dict) and isinstance(call.get("function"), dict):
        call = call["function"]
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return None
    arguments = call.get("arguments")
    if isinstance(arguments, str) and arguments:
        return ToolCall(call["name"], _json_or_none(arguments))
    return ToolCall(call["name"], arguments or {})


def first_object(text: str) -> dict[str, Any] | None:
    """Return the JSON object that starts at the first brace, whatever follows it."""
    try:
        found: dict[str, Any] = json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        return None
    return found


def _json_or_none(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _parse_tags(text: str, call: dict[str, str], argument: str, schemas: Schemas) -> ToolCall | None:
    """Parse an XML-like call, given transformers' description of its tags and the regex of one argument."""
    from transformers.utils.chat_parsing import parse_response

    field = call | {
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    template = {"start_anchor": OPENING, "fields": {"call": field}}  # The anchor is required, but unused here.
    closed = "".join(text.rpartition(call["close"])[:2])  # The parser would also accept a call that was cut off.
    try:
        message = parse_response(closed, template, prefix="", tools=[_inline_references(s) for s in schemas])
    except RecursionError:
        return None
    return as_tool_call(message.get("call"))


def _inline_references(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline each parameter's `$ref`, since the parser does not follow references when it casts arguments."""
    parameters = schema["function"].get("parameters") or {}

    def resolved(part: Any) -> dict[str, Any]:
        if not isinstance(part, dict):  # The schema `true` allows any value.
            return {}
        if "$ref" in part:
            definitions = parameters.get("$defs") or parameters.get("definitions") or {}
            definition = definitions.get(part["$ref"].rpartition("/")[2])
            return dict(definition) if isinstance(definition, dict) else {}
        return {"anyOf": [resolved(choice) for choice in part["anyOf"]]} if "anyOf" in part else part

    properties = {name: resolved(part) for name, part in (parameters.get("properties") or {}).items()}
    return {"name": schema["function"]["name"], "parameters": {"properties": properties}}
