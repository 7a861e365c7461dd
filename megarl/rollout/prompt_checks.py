"""Checks a run's prompts against its tokenizer at start-up. This needs neither weights nor a job."""

from collections.abc import Sequence
from typing import Any

from megarl.checkpoint.model_folder import ModelFolder
from megarl.checkpoint.tokenizer import read_tokenizer_config
from megarl.config.schema import Config
from megarl.data.chat_template import end_of_turn_id, text_after_reply
from megarl.data.prompts import PromptSet, bos_added_by, is_chat
from megarl.envs.registry import environment_spec
from megarl.rollout.stop_tokens import StopTokens


def check_prompts(config: Config, model: ModelFolder, tokenizer: Any, prompt_sets: Sequence[PromptSet]) -> list[str]:
    """Return warnings about the prompts, and raise UserError for a setting that cannot be honoured."""
    StopTokens(config, model, tokenizer)  # It checks the stop settings.
    spec = environment_spec(config)
    warnings = [
        None if spec.always_uses_chat_template else _missing_bos(config, model, tokenizer, prompt_sets),
        _missing_end_of_turn(config, tokenizer, prompt_sets),
        *spec.prompt_warnings(tokenizer),
    ]
    return [warning for warning in warnings if warning]


def _missing_bos(config: Config, model: ModelFolder, tokenizer: Any, prompt_sets: Sequence[PromptSet]) -> str | None:
    """Warn if the tokenizer would add a BOS token that the plain prompts lack."""
    bos = bos_added_by(tokenizer)
    if bos is None and read_tokenizer_config(model.tokenizer_path).get("add_bos_token"):
        bos = tokenizer.bos_token_id  # DeepSeek's folders ask for it only there.
    if bos is None or config.data.add_bos or config.data.chat:
        return None
    lacking = (prompts.problems[n] for prompts in prompt_sets for n, ids in enumerate(prompts.ids) if ids[0] != bos)
    if all(is_chat(problem, config.data) for problem in lacking):
        return None
    return (
        f"plain prompts lack the BOS token {tokenizer.decode([bos])}, which this model's tokenizer puts before "
        "every text. Set data.add_bos=true to add it"
    )


def _missing_end_of_turn(config: Config, tokenizer: Any, prompt_sets: Sequence[PromptSet]) -> str | None:
    """Warn if the run has chats, and nothing would end a reply where the chat template does."""
    rollout, following = config.rollout, text_after_reply(tokenizer)
    if rollout.end_of_turn != "auto" or rollout.stop or rollout.stop_token_ids or rollout.ignore_eos:
        return None
    if not following or end_of_turn_id(config, tokenizer) is not None:
        return None
    problems = (problem for prompts in prompt_sets for problem in prompts.problems)
    always_chat = environment_spec(config).always_uses_chat_template
    if not always_chat and not any(is_chat(problem, config.data) for problem in problems):
        return None
    return (
        f"the chat template follows a reply with {following[:40]!r}, which is no special token, so replies do not end "
        "there. Set rollout.stop to end them, or rollout.end_of_turn=null if the model ends them itself"
    )
