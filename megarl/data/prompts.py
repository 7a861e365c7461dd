"""Turns problems into prompts' token ids, within the length limit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import batched, tee
from typing import Any

import numpy as np
from jinja2 import TemplateError

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError
from megarl.core.records import Ints, Messages, Problem, ReasoningMarkers
from megarl.data.chat_template import render_chat
from megarl.data.control_tokens import ControlTokens
from megarl.data.problems import read_problems
from megarl.data.reading.readers import Source
from megarl.data.store import ProblemStore
from megarl.data.template import fill_template

BOXED_SYSTEM = "Think the problem through in steps, and write the final answer in \\boxed{}."
_BATCH = 256  # Prompts that are tokenized in one call.


@dataclass
class PromptSet:
    """Holds the problems that were kept, each with its prompt's token ids, and notes on those that were not."""

    problems: ProblemStore = field(default_factory=ProblemStore)
    ids: list[Ints] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    overlong: int = 0  # How many prompts `data.overlong` dropped or cut.
    files: list[range] = field(default_factory=list)  # For each source, the indices of its problems.
    unused_fields: dict[str, list[str]] = field(default_factory=dict)  # Keyed by `Source.given`.

    def __len__(self) -> int:
        return len(self.problems)


class PromptEncoder:
    """Turns prompts into the token ids that the model sees."""

    def __init__(self, config: DataConfig, tokenizer: Any, reasoning: ReasoningMarkers | None = None) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.control_tokens = ControlTokens(tokenizer, reasoning)
        self._bos_id = bos_id(tokenizer) if config.add_bos else None
        if config.add_bos and self._bos_id is None:
            raise UserError("data.add_bos: this model's tokenizer has no beginning-of-sequence token. Set it to false.")

    def encode_problems(self, problems: Iterable[Problem], where: str) -> Iterator[list[int]]:
        """Yield the ids of each problem's prompt. `where` names their file in an error."""
        for batch in batched(enumerate(problems, 1), _BATCH):
            texts = []
            for number, problem in batch:
                if self._config.system and not is_chat(problem, self._config):
                    raise UserError("data.system needs chat prompts, and these are plain text. Set data.chat=true.")
                try:
                    texts.append(self._render(templated_prompt(problem, self._config)))
                    texts[-1].encode()
                except (TemplateError, UnicodeError) as error:
                    raise UserError(f"{where}, problem {number} cannot be made a prompt: {error}") from error
            for (number, problem), ids in zip(batch, self.control_tokens.encode(texts), strict=True):
                if not ids:
                    raise UserError(f"{where}, problem {number}: the prompt has no tokens.")
                yield ids if is_chat(problem, self._config) else self._with_bos(ids)

    def encode(self, prompt: str | Messages) -> list[int]:
        """Return the ids of a finished prompt, to which `data.template` and `data.system` add nothing."""
        (ids,) = self.control_tokens.encode([self._render(prompt)])
        return self._with_bos(ids) if isinstance(prompt, str) else ids

    def cut(self, ids: list[int], limit: int) -> list[int]:
        """Cut a prompt as `data.overlong` says. It keeps the token that `data.add_bos` asks for."""
        if self._config.overlong == "cut_right":
            return ids[:limit]
        kept = ids[-limit:]
        return [ids[0], *kept[1:]] if ids[0] == self._bos_id else kept

    def _render(self, prompt: str | Messages) -> str:
        if isinstance(prompt, str):
            return prompt
        return render_chat(self.control_tokens.escape_messages(prompt), self._config, self._tokenizer)

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if self._bos_id is None or ids[:1] == [self._bos_id] else [self._bos_id, *ids]


def load_prompts(
    sources: list[Source],
    config: DataConfig,
    tokenizer: Any,
    limit: int,
    needs_answer: bool,
    reasoning: ReasoningMarkers | None = None,
) -> PromptSet:
    """Read the sources' problems and tokenize their prompts. `data.overlong` handles those above `limit` tokens."""
    prompts, encoder = PromptSet(), PromptEncoder(config, tokenizer, reasoning)
    for source in sources:
        read, path, first = read_problems(source, config, needs_answer), source.given, len(prompts)
        prompts.skipped += read.skipped
        prompts.unused_fields[path] = read.unused_fields
        problems, to_encode = tee(read.problems)  # The store unpickles a problem on every access.
        encoded = zip(problems, encoder.encode_problems(to_encode, path), strict=True)
        for number, (problem, ids) in enumerate(encoded, 1):
            if len(ids) > limit:
                prompts.overlong += 1
                if config.overlong == "error":
                    raise UserError(
                        f"{path}, problem {number} has {len(ids)} tokens, and the limit is {limit}. "
                        "Raise data.max_prompt_tokens, or set data.overlong to drop or cut_left."
                    )
                if config.overlong == "drop":
                    continue
                ids = encoder.cut(ids, limit)
            prompts.problems.append(problem)
            prompts.ids.append(np.array(ids, np.int32))
        prompts.files.append(range(first, len(prompts)))
    if sources and not prompts:
        raise UserError(
            f"Every prompt in {', '.join(source.given for source in sources)} is longer than {limit} tokens. "
            "Raise data.max_prompt_tokens, or set data.overlong=cut_left."
        )
    return prompts


def is_chat(problem: Problem, config: DataConfig) -> bool:
    """Return whether the problem's prompt goes through the chat template."""
    return config.chat or not isinstance(problem.prompt, str)


def templated_prompt(problem: Problem, config: DataConfig) -> str | Messages:
    """Return the problem's prompt with `data.template` and `data.system` applied."""
    if isinstance(problem.prompt, str) and not config.chat:
        return fill_template(config.template, problem.prompt, problem)
    return as_messages(problem, config)


def as_messages(problem: Problem, config: DataConfig) -> Messages:
    """Return the problem's prompt as a chat, with `data.template` and `data.system` applied."""
    prompt = problem.prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else [*map(dict, prompt)]
    for message in reversed(messages):
        if message["role"] == "user":
            message["content"] = fill_template(config.template, message["content"], problem)
            break
    if config.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.system})
    return messages


def bos_added_by(tokenizer: Any) -> int | None:
    """Return the id that the tokenizer puts before a text when it adds special tokens, if it puts one there."""
    first: int = tokenizer.encode("a")[0]
    return None if first == tokenizer.encode("a", add_special_tokens=False)[0] else first


def bos_id(tokenizer: Any) -> int | None:
    """Return the id of the tokenizer's beginning-of-sequence token, if it has one."""
    added = bos_added_by(tokenizer)
    return tokenizer.bos_token_id if added is None else added
