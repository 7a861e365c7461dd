"""Builds a problem's first prompt as the model and the reward will receive it, for the checks before a run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.plugin_settings import with_declared_defaults
from megarl.config.schema import Config
from megarl.core.records import Ints, Problem, RewardContext
from megarl.data.prompts import templated_prompt
from megarl.envs.dialogue import Dialogue
from megarl.envs.history import History
from megarl.envs.registry import environment_class, environment_spec
from megarl.envs.responses import ResponseReader
from megarl.envs.spec import PromptBuilder
from megarl.rewards.scorer import Scorer

Prompted = tuple[Problem, Ints]  # A problem, and the token ids of its prompt as the data loader made them.


@dataclass(frozen=True)
class Preview:
    """A problem with its first prompt."""

    problem: Problem
    context: RewardContext  # What the reward would be given along with a response.
    ids: Ints | None = None  # The prompt's token ids, or None if there is no tokenizer.


def preview_prompts(
    config: Config, tokenizer: Any, rows: list[Prompted], dialogue: PromptBuilder | None
) -> list[Preview]:
    """Return each row's first prompt. A dialogue builds its own, with its system prompt, tools and examples."""
    reader, previews = ResponseReader(config, tokenizer), []
    for problem, ids in rows:
        if dialogue is None:
            prompt = templated_prompt(problem, config.data)
        else:
            prompt = dialogue.opening(problem)
            ids = History(dialogue.chat_format, prompt).ids
        previews.append(Preview(problem, RewardContext(prompt, reader.markers_after(ids)), ids))
    return previews


@asynccontextmanager
async def open_dialogue(
    config: Config, tokenizer: Any, scorer: Scorer, context: int
) -> AsyncIterator[PromptBuilder | None]:
    """Yield the builder of the environment's first prompts, or None if it uses the data's prompts as they are."""
    if builder := environment_spec(config).prompt_builder(tokenizer):
        yield builder
    elif issubclass(kind := environment_class(config.rollout.environment), Dialogue):
        dialogue = kind(
            replace(config, algorithm=with_declared_defaults(config.algorithm, kind)), tokenizer, scorer, context
        )
        try:
            yield dialogue
        finally:
            await dialogue.close()
    else:
        yield None
