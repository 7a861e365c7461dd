"""Reads a record's prompt, which is plain text or a chat, and separates any final assistant reply from it."""

import re
from typing import Any

from megarl.core.errors import UserError
from megarl.core.records import Messages
from megarl.data.fields import with_plain_names
from megarl.data.reading.cells import restore_cell
from megarl.data.reading.text import check_characters, parse_json

_CHAT_AS_JSON = re.compile(r'\[\s*\{\s*"(role|content)"')
_CHAT_FROM_PANDAS = re.compile(r"\[\{'(role|content)': ")
_ASSISTANT_ROLES = ("assistant", "model")
_MESSAGE_KEYS = {"role", "content"}


def split_prompt(value: Any, place: str) -> tuple[str | Messages, str | None]:
    """Return the prompt without its final assistant messages, and their text, or None if it has none."""
    if isinstance(value, str) and value.startswith("["):
        value = _chat_in_text(value, place)
    if isinstance(value, str):
        check_characters(value, "prompt", place)
        return value, None
    if not isinstance(value, list):
        raise _not_a_prompt(place)
    messages = []
    for item in value:
        if not isinstance(item, dict):
            raise _not_a_prompt(place)
        message = item if item.keys() == _MESSAGE_KEYS else with_plain_names(item, place)
        if len(value) == 1 and message.get("from") in ("user", "human") and isinstance(message.get("value"), str):
            check_characters(message["value"], "prompt", place)
            return message["value"], None  # Open-Reasoner-Zero's form.
        if not isinstance(message.get("role"), str) or not isinstance(message.get("content"), str):
            raise _not_a_prompt(place)
        check_characters(message["content"], "prompt", place)
        messages.append(message)
    closing: list[str] = []
    while messages and messages[-1]["role"].lower() in _ASSISTANT_ROLES:
        closing.insert(0, messages.pop()["content"])
    if closing and all(message["role"] == "system" for message in messages):
        messages = []  # No user message is left, so there is no prompt.
    return messages, "\n".join(closing) or None


def _chat_in_text(text: str, place: str) -> Any:
    """Return the list of messages that a table's cell spells, or else the text."""
    if _CHAT_AS_JSON.match(text):
        return parse_json(text, place)
    if not _CHAT_FROM_PANDAS.match(text):
        return text
    if isinstance(chat := restore_cell(text), str):
        raise UserError(
            f"{place}: the prompt starts like a chat, but is not a complete list of messages. Is it cut short?"
        )
    return chat


def _not_a_prompt(place: str) -> UserError:
    return UserError(f"{place}: a prompt is text, or a list of messages with a `role` and a `content`.")
