"""Keeps text that spells a control token, such as `<|im_end|>`, from being encoded as that token.

Escaping puts a mark inside the spelling, so that the token is not matched. Encoding then removes the mark.
"""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from megarl.core.records import Messages, ReasoningMarkers
from megarl.data.chat_template import added_tokens, template_markers, turn_delimiters

_MARK = "\ufdd0\ufdef"  # Two of the code points that Unicode keeps for a program's internal use.
# A prompt names these to ask for them, and an example turn shows them. So they stay the tokens that the model writes.
_TOOL_TAGS = (
    "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<|python_tag|>",
    "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>",
)  # fmt: skip


class _Spellings:
    """Escapes the spellings of a set of tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        any_token = "|".join(re.escape(token) for token in tokens if len(token) > 1) or "(?!)"
        self._any_token = re.compile(any_token)
        self._first_character = re.compile(f"(?=(?:{any_token})).", re.DOTALL)  # Slower, but finds overlapping ones.

    def escape(self, text: str) -> str:
        return self._first_character.sub(rf"\g<0>{_MARK}", text) if self._any_token.search(text) else text


class ControlTokens:
    """Escapes a tokenizer's control tokens in text, and encodes text that may hold escapes."""

    def __init__(self, tokenizer: Any, reasoning: ReasoningMarkers | None = None) -> None:
        self._tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        markers = [ReasoningMarkers(), template_markers(tokenizer), reasoning or ReasoningMarkers()]
        reasoning_text = " ".join(f"{pair.opening} {pair.closing}" for pair in markers)
        control = (special | turn_delimiters(tokenizer)) - set(_TOOL_TAGS)
        self._control = _Spellings(token for token in control if token not in reasoning_text)
        self._added = _Spellings(added_tokens(tokenizer))

    def escape(self, text: str) -> str:
        """Escape special tokens and the delimiters of turns. Reasoning markers and tool tags stay tokens."""
        return self._control.escape(text)

    def escape_all(self, text: str) -> str:
        """Escape every added token, for text from outside such as a tool's result."""
        return self._added.escape(text.encode(errors="replace").decode())

    def escape_messages(self, messages: Messages) -> Messages:
        """Escape every string in the messages except their roles, including the arguments of earlier tool calls."""
        return [self._escape_value(m, m["role"] == "tool") | {"role": m["role"]} for m in messages]

    def escape_strings(self, value: Any) -> Any:
        """Escape every string inside lists and mappings, such as tools' schemas."""
        return self._escape_value(value, is_result=False)

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Return the ids of each text, with no special token added."""
        batch = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [
            self._unescaping_backend.encode(text, add_special_tokens=False).ids if _MARK in text else ids
            for text, ids in zip(texts, batch["input_ids"], strict=True)
        ]

    def _escape_value(self, value: Any, is_result: bool) -> Any:
        if isinstance(value, str):
            return self.escape_all(value) if is_result else self.escape(value)
        if isinstance(value, dict):
            return {key: self._escape_value(item, is_result) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_value(item, is_result) for item in value]
        return value

    @cached_property
    def _unescaping_backend(self) -> Any:
        """Return a copy of the tokenizer that removes the marks after it has matched the added tokens.

        Encoding the two sides of a mark apart would be simpler, but SentencePiece would put a space between them.
        """
        from tokenizers import Tokenizer

        definition = json.loads(self._tokenizer.backend_tokenizer.to_str())
        remove_marks = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        normalizers = [remove_marks, *filter(None, [definition["normalizer"]])]
        definition |= {
            "truncation": None,
            "padding": None,
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
        }
        for token in definition["added_tokens"]:
            token["normalized"] = False  # It is then matched before the normalizers run.
        return Tokenizer.from_str(json.dumps(definition))


def unescape(text: str) -> str:
    """Return the text without the marks that escaping added."""
    return text.replace(_MARK, "")


def before_first(strings: Iterable[str], escaped: str) -> str:
    """Return escaped text up to the first of these strings, which may have marks inside it there."""
    pattern = "|".join(f"(?:{_MARK})?".join(map(re.escape, string)) for string in strings)
    return re.split(pattern, escaped, maxsplit=1)[0] if pattern else escaped
