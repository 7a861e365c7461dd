"""The `data` section of a config."""

from dataclasses import dataclass
from typing import Literal

from megarl.config.sections.setting import setting


@dataclass
class DataConfig:
    """These settings name the problems and turn them into prompts. See [Data](data.md) and [Prompts](prompts.md)."""

    train: str | list[str] | None = setting(
        None,
        "Train on the problems in these files, folders, globs, `hf://NAME` data sets or `reasoning-gym:TASK` tasks. "
        "It may be `null` only with `rollout.replay` or `tasks`.",
    )
    eval: str | list[str] | None = setting(
        None,
        "Evaluate on the held-out problems in these files, folders, globs, `hf://NAME` data sets or "
        "`reasoning-gym:TASK` tasks. `null` turns evaluation off.",
    )
    prompt_key: str | None = setting(
        None,
        "Read the prompt from this field of each record, with dots for a nested field. `null` looks for the usual "
        "names, such as `prompt` and `question`.",
    )
    answer_key: str | None = setting(
        None,
        "Read the gold answer from this field of each record, with dots for a nested field. `null` looks for the "
        "usual names, such as `answer` and `ground_truth`.",
    )
    response_key: str | None = setting(
        None,
        "Read the response that `sft` trains on from this field of each record, with dots for a nested field. `null` "
        "takes a chat's own assistant messages, or looks for the usual names, such as `response` and `completion`.",
    )
    template: str = setting(
        "{prompt}",
        "Wrap each plain prompt, or a chat's last user message, in this text. `{prompt}` stands for the prompt, and "
        "`{NAME}` for any other field of the record.",
    )
    add_bos: bool = setting(
        False,
        "Start each plain-text prompt with the tokenizer's beginning-of-sequence token. Chats are left to their "
        "template.",
    )
    chat: bool = setting(
        False,
        "Send each plain-text prompt through the model's chat template, as a user message. A list of messages always "
        "goes through it.",
    )
    system: str | None = setting(
        None,
        "Add this system message to each chat that has none. Plain-text prompts need `data.chat=true` for it. "
        "`null` adds no message.",
    )
    max_prompt_tokens: int | None = setting(
        None,
        "Limit a prompt to this many tokens; `data.overlong` handles longer ones. `null` is the model's context "
        "length minus one.",
        at_least=1,
    )
    overlong: Literal["drop", "cut_left", "cut_right", "error"] = setting(
        "drop",
        "Handle a prompt above `data.max_prompt_tokens` in this way: `drop` skips the problem, `cut_left` removes the "
        "prompt's start, `cut_right` removes its end, and `error` stops the run.",
    )
    qwen3_thinking: bool = setting(
        True,
        "Leave the chat template's thinking mode as it is. `false` passes it `enable_thinking=False`, which turns off "
        "reasoning in models such as Qwen3.",
    )
    drop_last: bool = setting(
        False,
        "Drop the problems at the end of each epoch that do not fill a step. Otherwise a step can span two epochs.",
    )
    shuffle: bool = setting(
        True, "Shuffle the training problems again for each epoch. `false` keeps the order of the files."
    )
