"""Builds a conversation's token ids turn by turn.

Sampled ids are kept as they are rather than decoded and tokenized again, so each turn's prompt extends the last one and
the prefix tree computes the history once. Text from tools and users is escaped, so it never becomes a special token.
"""

import copy
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from typing import Any, Self

import numpy as np

from megarl.config.schema import Config
from megarl.core.prefixes import common_prefix
from megarl.core.records import Ints, Messages, Row
from megarl.data.chat_template import QUESTION, added_tokens, reasoning_markers, render_chat
from megarl.data.control_tokens import ControlTokens, before_first, unescape


class ChatFormat:
    """Converts between messages, text and token ids, using a tokenizer's chat template and the tools' schemas."""

    def __init__(
        self, tokenizer: Any, config: Config, schemas: list[dict[str, Any]], *, joins_results: bool = False
    ) -> None:
        """With `joins_results`, tool results in a row are one user message for a template without tools."""
        self._tokenizer, self._data, self._joins_results = tokenizer, config.data, joins_results
        self.reasoning = reasoning_markers(config.reward, tokenizer)
        self.control_tokens = ControlTokens(tokenizer, self.reasoning)
        # All added tokens, since Qwen does not mark <tool_response> and <think> as special.
        self._added_ids = frozenset(added_tokens(tokenizer).values())
        special_ids = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        # Stop tokens that are part of the reply's text, such as a closing tag.
        self.text_stop_ids = frozenset(config.rollout.stop_token_ids) - special_ids
        without_tools = render_chat([QUESTION], config.data, tokenizer)
        self.takes_tools = render_chat([QUESTION], config.data, tokenizer, schemas) != without_tools
        self._schemas = schemas if self.takes_tools else []

    def with_schemas(self, schemas: list[dict[str, Any]]) -> Self:
        """Return this format with other tools, which a client has sent. That is far quicker than making one."""
        other = copy.copy(self)
        other._schemas = self.control_tokens.escape_strings(schemas) if self.takes_tools else []
        return other

    def render(self, messages: Messages) -> str:
        """Apply the chat template. If it does not support tools, their results become user messages."""
        if not self.takes_tools:
            runs = groupby(messages, lambda message: message["role"] == "tool")
            messages = [m for are_results, run in runs for m in (self._as_user(run) if are_results else run)]
        return render_chat(messages, self._data, self._tokenizer, self._schemas)

    def _as_user(self, results: Iterable[dict[str, Any]]) -> Messages:
        texts = [f"<tool_response>\n{result['content']}\n</tool_response>" for result in results]
        return [{"role": "user", "content": text} for text in (["\n".join(texts)] if self._joins_results else texts)]

    def encode(self, text: str) -> Ints:
        """Tokenize rendered text, in which an escaped special token is ordinary text."""
        return np.array(self.control_tokens.encode([text])[0], np.int32)

    def decode(self, ids: Ints) -> str:
        """Decode sampled ids, and escape any added token that the policy only spelled out of ordinary tokens."""
        runs = ((is_added, list(run)) for is_added, run in groupby(ids.tolist(), self._added_ids.__contains__))
        texts = ((is_added, self._tokenizer.decode(run, clean_up_tokenization_spaces=False)) for is_added, run in runs)
        return "".join(text if is_added else self.control_tokens.escape_all(text) for is_added, text in texts)


class History:
    """One conversation. `ids`, of shape [tokens], is the prompt of the policy's next turn."""

    def __init__(self, chat_format: ChatFormat, opening: Messages) -> None:
        self._format, self._messages = chat_format, chat_format.control_tokens.escape_messages(opening)
        self._text = chat_format.render(self._messages)
        self.ids = chat_format.encode(self._text)

    def branch(self) -> Self:
        """Return a copy, which can be continued in another way."""
        other = copy.copy(self)
        other._messages = list(self._messages)
        return other

    def add_reply(self, row: Row, stop_ids: tuple[int, ...], cut_before: tuple[str, ...] = ()) -> str:
        """Append a sampled turn up to the first string of `cut_before`, and return its text.

        The end-of-turn token is dropped, because the template adds it again along with whatever follows it.
        """
        last = int(row.output_ids[-1])
        ids = row.output_ids[:-1] if last in stop_ids and last not in self._format.text_stop_ids else row.output_ids
        decoded = self._format.decode(ids)
        text = before_first(cut_before, decoded)
        while not text.startswith(decoded):  # Where the cut is inside a token, the next turn tokenizes its start.
            decoded = self._format.decode(ids := ids[:-1])
        self._messages.append({"role": "assistant", "content": text})
        self._text, self.ids = self._text + decoded, np.concatenate([self.ids, ids])
        return unescape(text)

    def add_observations(self, messages: Messages) -> int:
        """Call `add_messages` with the environment's messages, in which no text becomes an added token."""
        escape = self._format.control_tokens.escape_all
        return self.add_messages([message | {"content": escape(message["content"])} for message in messages])

    def add_messages(self, escaped: Messages) -> int:
        """Append messages after a reply, and return how many earlier tokens the chat template rewrote.

        Some templates drop earlier reasoning, for example. The trainer cannot share rewritten tokens between turns.
        """
        before = self.ids
        text = self._render_with_observations(escaped)
        if text.startswith(self._text):
            self.ids = np.concatenate([before, self._format.encode(text[len(self._text) :])])
        else:
            self.ids = self._format.encode(text)
        self._text = text
        return len(before) - common_prefix(before, self.ids)

    def _render_with_observations(self, observations: Messages) -> str:
        """Add the observations and render the chat, with the last reply in the form that the template changes least."""
        *earlier, reply = self._messages
        renderings = []
        for form in self._reply_forms(reply):
            messages = [*earlier, form, *observations]
            text = self._format.render(messages)
            if text.startswith(self._text):
                self._messages = messages
                return text
            kept = len(commonprefix([self._text, text]))  # noqa: RUF071 (these are texts, not paths)
            renderings.append((kept, messages, text))
        _, self._messages, text = max(renderings, key=itemgetter(0))
        return text

    def _reply_forms(self, reply: dict[str, Any]) -> Messages:
        """Return a reply's equivalent messages. Some templates read reasoning from the text, some from a field."""
        markers = self._format.reasoning
        if markers is None or markers.closing not in reply["content"]:
            return [reply]
        block, _, answer = reply["content"].partition(markers.closing)
        reasoning = block.lstrip().removeprefix(markers.opening).strip("\n")
        forms = [reply, reply | {"reasoning_content": reasoning, "content": answer.lstrip("\n")}]
        prompt = self._text.removesuffix(reply["content"])
        if prompt.rstrip().endswith(markers.opening):  # The reply itself then lacks the opening marker.
            forms.append(reply | {"content": prompt[prompt.rindex(markers.opening) :] + reply["content"]})
        return forms
