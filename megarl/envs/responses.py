"""Decodes a response into the text that a reward scores, and builds the context that the reward gets with it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megarl.config.schema import Config
from megarl.core.records import Ints, Messages, ReasoningMarkers, RewardContext, Row
from megarl.data.chat_template import added_tokens, end_of_turn_id, reasoning_markers
from megarl.data.prompts import PromptEncoder

_TAIL_TOKENS = 64  # How much of a prompt's end is searched for a reasoning marker, which may be one token a byte.


class ResponseReader:
    """Decodes the policy's responses, following the run's stop strings and reasoning markers."""

    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.reasoning = reasoning_markers(config.reward, tokenizer)
        self.end_of_turn = end_of_turn_id(config, tokenizer)
        self.encoder = PromptEncoder(config.data, tokenizer, self.reasoning)
        markers = f"{self.reasoning.opening} {self.reasoning.closing}" if self.reasoning else ""
        added = tokenizer.added_tokens_decoder
        self._hidden_ids = {id_ for id_, token in added.items() if token.special and token.content not in markers}
        self._hidden_ids |= {self.end_of_turn} & set(added_tokens(tokenizer).values())

    def text(self, ids: Ints, keep_special: bool = False) -> str:
        """Decode a response up to the end of its stop string. Reasoning markers stay, even as special tokens."""
        shown = [id_ for id_ in ids.tolist() if keep_special or id_ not in self._hidden_ids]
        return self.cut_after_stop(self._tokenizer.decode(shown))

    def cut_after_stop(self, text: str) -> str:
        """Cut the text after its first `rollout.stop` string. The token that completes one may hold more text."""
        ends = [text.index(stop) + len(stop) for stop in self._config.rollout.stop if stop in text]
        return text[: min(ends, default=None)]

    def context(self, prompt: str | Messages, rows: Sequence[Row] = ()) -> RewardContext:
        """Return the context of a response to `prompt`. `rows` are the episode's turns, where they are known."""
        if not rows:
            return RewardContext(prompt, self.markers_after(self.encoder.encode(prompt)))
        response_ids = np.concatenate([row.output_ids for row in rows])
        return RewardContext(prompt, self.markers_after(rows[-1].prompt_ids), len(rows), response_ids)

    def markers_after(self, prompt_ids: Ints | list[int]) -> ReasoningMarkers | None:
        """Return the reasoning markers for a response to this prompt, which may itself open the reasoning block."""
        if self.reasoning is None:
            return None
        end = self._tokenizer.decode([int(id_) for id_ in prompt_ids[-_TAIL_TOKENS:]])
        return self.reasoning.after_prompt(end)
