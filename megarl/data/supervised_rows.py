"""Turns a demonstration into rows: one for each assistant turn, as the policy would have sampled it.

A row's prompt is what a rollout would send, and its output runs to the token that ends the turn. So a chat template
that drops earlier reasoning does so here too, and the prefix tree shares whatever the turns have in common.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jinja2 import TemplateError

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError
from megarl.core.records import Messages, Row
from megarl.data.chat_template import QUESTION, added_tokens, render_chat, render_sample, template_markers
from megarl.data.demonstrations import Demonstration
from megarl.data.messages import REASONING_FIELDS
from megarl.data.prompts import PromptEncoder

_MARK = "StartOfTheAnswer"
_NO_TOOLS = "Use a model whose template has tools, or write them into the messages' content."


@dataclass(frozen=True)
class Endings:
    """The tokens that end a response."""

    stop_ids: tuple[int, ...]
    of_text: int
    of_turn: int


class RowEncoder:
    """Tokenizes demonstrations, within the limits on a row's length."""

    def __init__(self, config: DataConfig, tokenizer: Any, endings: Endings, context: int) -> None:
        self._config, self._tokenizer, self._endings, self._context = config, tokenizer, endings, context
        self._prompts, self._markers = PromptEncoder(config, tokenizer), template_markers(tokenizer)
        self._control = self._prompts.control_tokens
        self._end_of_call = self._token_before_results()
        self.max_prompt_tokens = config.max_prompt_tokens or context - 1

    def rows(self, demonstration: Demonstration) -> tuple[list[Row], int]:
        """Return the rows that are trained on, and how many `data.overlong` has dropped or cut."""
        try:
            whole = self._whole_rows(demonstration)
        except (TemplateError, TypeError, UnicodeError) as error:
            raise UserError(f"{demonstration.place}: the model's chat template rejects the chat: {error}") from error
        fitted = [self._fitted(row, demonstration.place) for row in whole]
        return [row for row in fitted if row], sum(new is not old for new, old in zip(fitted, whole, strict=True))

    def _whole_rows(self, demonstration: Demonstration) -> list[Row]:
        if isinstance(prompt := demonstration.prompt, str):
            return [self._plain_row(prompt, demonstration.response)]
        messages, tools = self._control.escape_messages(prompt), self._control.escape_strings(demonstration.tools)
        turns = [number for number, message in enumerate(messages) if number and message.get("weight")]
        return [self._turn(messages[:turn], messages[turn], tools, demonstration.place) for turn in turns]

    def _plain_row(self, prompt: str, response: str) -> Row:
        prompt_ids = self._prompts.encode(prompt)
        output = self._continuation(prompt_ids, self._prompts.encode(prompt + response), response)
        return _row(prompt_ids, output if output[-1] in self._endings.stop_ids else [*output, self._endings.of_text])

    def _turn(self, history: Messages, reply: dict[str, Any], tools: list[Any], place: str) -> Row:
        prompt = render_chat(history, self._config, self._tokenizer, tools)
        if tools and prompt == render_chat(history, self._config, self._tokenizer):
            raise UserError(f"{place} has `tools`, which the model's chat template leaves out. {_NO_TOOLS}")
        text = self._reply_text(prompt, history, reply, tools, place)
        prompt_ids, whole = self._control.encode([prompt, prompt + text])
        output = self._continuation(prompt_ids, whole, text)
        ending = self._end_of_call if reply.get("tool_calls") and self._end_of_call else self._endings.of_turn
        # The messages' own text is escaped, so a stop token can only be the template's.
        end = next((n for n, token in enumerate(output) if token in self._endings.stop_ids), None)
        return _row(prompt_ids, [*output, ending] if end is None else output[: end + 1])

    def _reply_text(self, prompt: str, history: Messages, reply: dict[str, Any], tools: list[Any], place: str) -> str:
        """Return what follows the prompt: the reply as the template writes it, with any reasoning that it strips."""

        def written(message: dict[str, Any]) -> str:
            return render_chat([*history, message], self._config, self._tokenizer, tools, opens_reply=False)

        opening, closing = self._markers.opening, self._markers.closing
        inline, is_closed, answer = reply["content"].rpartition(closing)
        reasoning = (reply.get("reasoning_content") or inline.lstrip().removeprefix(opening)).strip()
        bare = {key: value for key, value in reply.items() if key not in REASONING_FIELDS}
        bare["content"] = answer.lstrip() if is_closed else answer
        chat = written(reply)
        if "tool_calls" in reply and chat == written({key: reply[key] for key in reply if key != "tool_calls"}):
            raise UserError(f"{place} has a tool call that the model's chat template cannot write. {_NO_TOOLS}")
        if chat.startswith(prompt) and not (reasoning and chat == written(bare)):
            return chat[len(prompt) :]
        if reasoning and prompt.rstrip().endswith(closing):
            raise UserError(f"{place} has reasoning, and the prompt turns that off. Set data.qwen3_thinking=true.")
        answer = bare["content"]
        if "tool_calls" in reply:
            _, is_marked, answer = written(bare | {"content": _MARK + answer}).rpartition(_MARK)
            answer = answer if is_marked else written(bare).removeprefix(prompt)  # Some drop a call's content.
        is_opened = prompt.rstrip().endswith(opening)
        if not reasoning and not is_opened:
            return str(answer)
        return f"{'' if is_opened else opening + '\n'}{reasoning}\n{closing}\n\n{answer.lstrip()}"

    def _continuation(self, prompt_ids: list[int], whole: list[int], text: str) -> list[int]:
        """Return the ids that follow the prompt's. Where a token spans the two, the text is tokenized alone."""
        if whole[: len(prompt_ids)] == prompt_ids:
            return whole[len(prompt_ids) :]
        return self._control.encode([text])[0]

    def _fitted(self, row: Row, place: str) -> Row | None:
        prompt, room = len(row.prompt_ids), self._context - len(row.prompt_ids)
        if prompt <= self.max_prompt_tokens and len(row.output_ids) <= room:
            return row
        if self._config.overlong == "error":
            raise UserError(
                f"{place} has a prompt of {prompt} tokens and a response of {len(row.output_ids)}. A prompt can have "
                f"{self.max_prompt_tokens}, and both together {self._context}. Set data.overlong to drop or cut_right."
            )
        if self._config.overlong == "drop" or prompt > self.max_prompt_tokens:
            return None
        return replace(row, output_ids=row.output_ids[:room], truncated=True)

    def _token_before_results(self) -> int | None:
        """Return the stop token that follows a tool call, in a template like GLM's where the next turn ends a reply."""
        reply = {"role": "assistant", "content": "SampleReply"}
        chat = render_sample([QUESTION, reply, {"role": "tool", "content": "SampleResult"}], self._tokenizer)
        following, tokens = chat.partition(reply["content"])[2].lstrip(), added_tokens(self._tokenizer)
        token = tokens.get(max(filter(following.startswith, tokens), key=len, default=""))
        return token if token in self._endings.stop_ids else None


def _row(prompt_ids: list[int], output_ids: list[int]) -> Row:
    return Row(np.array(prompt_ids, np.int32), np.array(output_ids, np.int32))
