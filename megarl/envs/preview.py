"""A problem's first prompt as the model and the reward will get it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from megarl.config.schema import Config
from megarl.core.records import Ints, Problem, RewardContext
from megarl.data.prompts import templated_prompt
from megarl.envs.dialogue import Dialogue
from megarl.envs.history import History
from megarl.envs.registry import environment_class, environment_spec
from megarl.envs.responses import ResponseReader
from megarl.envs.spec import PromptBuilder
from megarl.rewards.scorer import Scorer

Prompted = tuple[Problem, Ints]  # A problem, and the ids that were loaded for it.


@dataclass(frozen=True)
class Preview:
    problem: Problem
    context: RewardContext  # A response to the prompt is scored in it.
    ids: Ints | None = None  # None where no model is named.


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
    """Give what builds the config's prompts outside a run, or None if its environment is no dialogue."""
    if builder := environment_spec(config).prompt_builder(tokenizer):
        yield builder
    elif issubclass(kind := environment_class(config.rollout.environment), Dialogue):
        dialogue = kind(config, tokenizer, scorer, context)
        try:
            yield dialogue
        finally:
            await dialogue.close()
    else:
        yield None
