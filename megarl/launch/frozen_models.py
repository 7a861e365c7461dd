"""Opening a run's teacher and its reference model, and checking that they read tokens as the policy does."""

import asyncio
import json
from typing import Any

from megarl.checkpoint.model_folder import ModelFolder, open_model
from megarl.config.schema import Config
from megarl.config.tasks import task_configs
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.planning.batch_shapes import longest_row
from megarl.planning.scoring_models import ScoringModelSpec, scoring_model_specs


def open_frozen_models(config: Config, policy: ModelFolder, layout: Layout) -> dict[str, ModelFolder]:
    """Return the folders of `teacher.path` and `reference.path` by name, and check any `teacher.url`."""
    if config.teacher.url:
        from megarl.engines.sglang.teacher import check_teacher_server  # A replay runs without the HTTP libraries.

        asyncio.run(check_teacher_server(config.teacher.url, policy.load_tokenizer(), policy.architecture.vocabulary))
    folders = {}
    for spec in scoring_model_specs(config, policy.architecture, layout):
        if spec.path:
            _check_sizes(spec, config, policy.architecture)
            folders[spec.name] = open_model(spec.path, f"{spec.name}.path", needs_tokenizer=True)
            if difference := _difference(policy.load_tokenizer(), folders[spec.name].load_tokenizer()):
                raise UserError(
                    f"{spec.name}.path: its tokenizer is not that of model.path: {difference}. A {spec.name} scores "
                    "the policy's own token ids, so choose one with the same tokenizer."
                )
    return folders


def _check_sizes(spec: ScoringModelSpec, config: Config, policy: Architecture) -> None:
    name, model = spec.name, spec.architecture
    if model.vocabulary < policy.vocabulary:
        raise UserError(
            f"{name}.path: its vocab_size is {model.vocabulary}, and the policy can sample any of {policy.vocabulary} "
            f"ids. Choose a {name} with the same tokenizer, and a vocab_size that is at least as large."
        )
    is_limited = all(task.data.max_prompt_tokens for task in task_configs(config))
    longest = longest_row(config, policy) if is_limited else policy.context
    if model.context < longest:
        raise UserError(
            f"{name}.path: its context has {model.context} tokens, and a row can have {longest}. Lower "
            "data.max_prompt_tokens and rollout.max_new_tokens until they fit."
        )


def _difference(policy: Any, other: Any) -> str:
    """Return one way in which two tokenizers differ, or "" if they do not. Chat templates play no part."""
    own, theirs = ({number: token for token, number in each.get_vocab().items()} for each in (policy, other))
    for number in sorted(own.keys() | theirs.keys()):
        if own.get(number) != theirs.get(number):
            here, there = (repr(tokens[number]) if number in tokens else "unused" for tokens in (own, theirs))
            return f"id {number} is {here} in the policy's, and {there} in this one"
    merges = [json.loads(each.backend_tokenizer.to_str())["model"].get("merges") for each in (policy, other)]
    return "they merge the same tokens differently" if merges[0] != merges[1] else ""
