"""Renders chats, and finds a chat template's end of turn and reasoning markers by rendering sample chats."""

import re
from typing import Any

from jinja2 import TemplateError

from megarl.config.schema import Config, DataConfig, RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Messages, ReasoningMarkers

QUESTION = {"role": "user", "content": "SampleQuestion"}
_REPLY = {"role": "assistant", "content": "SampleReply"}
_REASONING = "SampleReasoning"
_TAG = r"<[^<>\s]+>\w*|\[[^\[\]\s]+\]"
_REASONING_WORD = r"[\w:]*(?:think|thought|reason)\w*"
_REASONING_TAG = re.compile(rf"</?(?P<angled>{_REASONING_WORD})>|\[/(?P<bracketed>{_REASONING_WORD})\]", re.IGNORECASE)


def render_chat(
    messages: Messages, config: DataConfig, tokenizer: Any, tools: list[Any] | None = None, opens_reply: bool = True
) -> str:
    """Return the chat as text. With `opens_reply`, it ends where the model's reply begins."""
    if not tokenizer.chat_template:
        raise UserError("The model has no chat template. Use plain text, with data.chat and rise.chat false.")
    options = {"tools": tools or None} | ({} if config.qwen3_thinking else {"enable_thinking": False})
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=opens_reply, **options))


def render_sample(messages: Messages, tokenizer: Any, tools: list[Any] | None = None) -> str:
    """Return a sample chat as text, or "" where the model has no template or its template rejects the chat."""
    if not tokenizer.chat_template:
        return ""
    try:
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))
    except (TemplateError, TypeError, ValueError):
        return ""


def added_tokens(tokenizer: Any) -> dict[str, int]:
    """Return the id of each token that is matched as a whole, by its text. Runs of whitespace are left out."""
    return {token.content: number for number, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}


def turn_delimiters(tokenizer: Any) -> set[str]:
    """Return the added tokens that the template puts around turns. Not every tokenizer marks them as special."""
    turns = [QUESTION, _REPLY, QUESTION]
    text = render_sample(turns, tokenizer) + render_sample([QUESTION | {"role": "system"}, *turns], tokenizer)
    # A template's default system prompt may hold ordinary words that were added to the vocabulary.
    return {token for token in added_tokens(tokenizer) if token in text and not token.strip().isalnum()}


def text_after_reply(tokenizer: Any) -> str:
    """Return what the template writes after a reply. Where that is nothing, as in GLM's, the next turn ends it."""
    for chat in ([QUESTION, _REPLY], [QUESTION, _REPLY, QUESTION]):
        after = render_sample(chat, tokenizer).partition(_REPLY["content"])[2]
        if text := after.partition(QUESTION["content"])[0].strip():
            return text
    return ""


def end_of_turn_id(config: Config, tokenizer: Any) -> int | None:
    """Return the id of `rollout.end_of_turn`, or None where there is no such token."""
    named = config.rollout.end_of_turn
    if named is None:
        return None
    tokens = added_tokens(tokenizer)
    if named == "auto":
        following = text_after_reply(tokenizer)
        return tokens.get(max(filter(following.startswith, tokens), key=len, default=""))
    ids: list[int] = [tokens[named]] if named in tokens else tokenizer.encode(named, add_special_tokens=False)
    if len(ids) != 1:
        raise UserError(
            f"rollout.end_of_turn must be one token, and {named!r} is {len(ids)} for this model. "
            "Put a longer string into rollout.stop."
        )
    return ids[0]


def reasoning_markers(config: RewardConfig, tokenizer: Any) -> ReasoningMarkers | None:
    """Return the markers that `reward.reasoning_markers` stands for. The tokenizer may be None."""
    chosen = config.reasoning_markers
    if chosen == "none":
        return None
    if chosen == "auto":
        return ReasoningMarkers() if tokenizer is None else template_markers(tokenizer)
    if len(chosen) != 2 or not all(marker.strip() for marker in chosen):
        raise UserError("reward.reasoning_markers takes two strings, the opening and the closing one, or auto or none.")
    return ReasoningMarkers(chosen[0], chosen[1])


def template_markers(tokenizer: Any) -> ReasoningMarkers:
    """Return the template's reasoning markers. Without any they are `<think>` and `</think>`, as prompts ask for."""
    reply = _REPLY | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _REASONING)
    around_reasoning = rf"(?P<opening>{_TAG})\s*{_REASONING}\s*(?P<closing>{_TAG})\s*{_REPLY['content']}"
    if shown := re.search(around_reasoning, render_sample([QUESTION, reply], tokenizer)):
        return ReasoningMarkers(shown["opening"], shown["closing"])
    # Other templates only open the block, or strip it from earlier turns.
    if tag := _REASONING_TAG.search(str(tokenizer.chat_template)):
        if name := tag["angled"]:
            return ReasoningMarkers(f"<{name}>", f"</{name}>")
        return ReasoningMarkers(f"[{tag['bracketed']}]", f"[/{tag['bracketed']}]")
    return ReasoningMarkers()
