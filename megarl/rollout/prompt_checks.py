"""The start-up checks of prompts. They need a config and a model's tokenizer, but no weights and no job."""

from collections.abc import Sequence
from typing import Any

from megarl.checkpoint.model_folder import ModelFolder
from megarl.checkpoint.tokenizer import read_tokenizer_config
from megarl.config.schema import Config
from megarl.data.chat_template import end_of_turn_id, text_after_reply
from megarl.data.prompts import PromptSet, bos_added_by, is_chat
from megarl.envs.agent.tool_formats import choose_tool_format, formats_shown_in
from megarl.rollout.stop_tokens import StopTokens


def check_prompts(config: Config, model: ModelFolder, tokenizer: Any, prompt_sets: Sequence[PromptSet]) -> list[str]:
    """Return warnings about the prompts, and raise UserError for a setting that cannot be honoured."""
    StopTokens(config, model, tokenizer)
    is_agent = config.rollout.environment == "agent"
    warnings = [
        None if is_agent else _missing_bos(config, model, tokenizer, prompt_sets),
        _missing_end_of_turn(config, tokenizer, prompt_sets),
        _other_tool_format(config, tokenizer) if is_agent else None,
    ]
    return [warning for warning in warnings if warning]


def _missing_bos(config: Config, model: ModelFolder, tokenizer: Any, prompt_sets: Sequence[PromptSet]) -> str | None:
    bos = bos_added_by(tokenizer)
    if bos is None and read_tokenizer_config(model.path).get("add_bos_token"):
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
    rollout, following = config.rollout, text_after_reply(tokenizer)
    if rollout.end_of_turn != "auto" or rollout.stop or rollout.stop_token_ids or rollout.ignore_eos:
        return None
    if not following or end_of_turn_id(config, tokenizer) is not None:
        return None
    problems = (problem for prompts in prompt_sets for problem in prompts.problems)
    if rollout.environment != "agent" and not any(is_chat(problem, config.data) for problem in problems):
        return None
    return (
        f"the chat template follows a reply with {following[:40]!r}, which is no special token, so replies do not end "
        "there. Set rollout.stop to end them, or rollout.end_of_turn=null if the model ends them itself"
    )


def _other_tool_format(config: Config, tokenizer: Any) -> str | None:
    chosen, shown = choose_tool_format(config, tokenizer), formats_shown_in(config.data.system or "")
    if not shown or chosen in shown:
        return None
    return (
        f"data.system asks for tool calls in the {shown[0].name} format, and they are parsed as {chosen.name}. "
        "Rewrite it, or set agent.tool_format"
    )
