"""Builds the prompt that asks the policy to rate one of its own solutions."""

import re
from dataclasses import dataclass

import numpy as np

from megarl.config.schema import Config
from megarl.core.records import Episode, Ints, Messages, Problem
from megarl.data.control_tokens import unescape
from megarl.data.prompts import BOXED_SYSTEM
from megarl.envs.responses import ResponseReader
from megarl.envs.rise.templates import TEMPLATES

_PLACEHOLDER = re.compile(r"\{(question|solution)\}")
_ELLIPSIS = "\n[...]\n"


@dataclass(frozen=True)
class CritiquePrompt:
    """A critique's prompt, as text or messages and as token ids."""

    prompt: str | Messages
    ids: Ints
    is_shortened: bool  # Whether the middle of the solution was removed to make it fit.


class CritiquePrompts:
    """Fills `rise.template` with a question and a solution, within the limit on a prompt's length."""

    def __init__(self, config: Config, reader: ResponseReader, context: int) -> None:
        self._config, self._reader = config, reader
        template = config.rise.template
        self._template = TEMPLATES[template] if isinstance(template, int) else template
        self._max_tokens = config.data.max_prompt_tokens or context - 1

    def build(self, problem: Problem, solution: Episode) -> CritiquePrompt | None:
        """Return the prompt for rating a solution, or None if no part of the solution fits.

        A solution that is too long loses its middle, since its end holds the answer that is rated.
        """
        text = self._without_reasoning(solution)
        prompt, kept = self._fill(problem, text), len(text)
        while len(ids := self._reader.encoder.encode(prompt)) > self._max_tokens:
            if not kept:
                return None
            # Remove a character for each excess token, and at least a tenth, so that the loop ends quickly.
            kept = max(min(kept - (len(ids) - self._max_tokens), kept * 9 // 10), 0)
            prompt = self._fill(problem, text[: kept // 2] + _ELLIPSIS + text[len(text) - (kept - kept // 2) :])
        if text and not kept:
            return None
        prompt = unescape(prompt) if isinstance(prompt, str) else prompt
        return CritiquePrompt(prompt, np.array(ids, np.int32), is_shortened=kept < len(text))

    def _without_reasoning(self, solution: Episode) -> str:
        text, markers = self._reader.text(solution.rows[-1].output_ids), self._reader.reasoning
        return (text.rpartition(markers.closing)[2] if markers else text).strip()

    def _fill(self, problem: Problem, solution: str) -> str | Messages:
        values = {"question": problem.question, "solution": solution}
        if not self._config.rise.chat:
            # Special tokens in a plain template stay special. In a chat, the encoder escapes the whole message.
            values = {name: self._reader.encoder.control_tokens.escape(value) for name, value in values.items()}
        # One pass, so that a question which contains "{solution}" stays as it is.
        content = _PLACEHOLDER.sub(lambda placeholder: values[placeholder[1]], self._template)
        if not self._config.rise.chat:
            return content
        return [{"role": "system", "content": self._system_prompt(problem)}, {"role": "user", "content": content}]

    def _system_prompt(self, problem: Problem) -> str:
        messages = [] if isinstance(problem.prompt, str) else problem.prompt
        default = self._config.data.system or BOXED_SYSTEM
        return next((message["content"] for message in messages if message["role"] == "system"), default)
