"""Turns records into demonstrations for supervised training: a whole chat, or a plain prompt and its response."""

import json
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError
from megarl.core.records import Messages, Problem
from megarl.data.fields import field_name, is_blank, locate, lookup
from megarl.data.messages import read_messages, read_replies, read_tools
from megarl.data.problems import ProblemBuilder, missing_field
from megarl.data.prompts import as_messages, templated_prompt
from megarl.data.reading.readers import Source, read_written_records
from megarl.data.reading.shards import format_suffix
from megarl.data.reading.text import check_characters
from megarl.data.store import ProblemStore
from megarl.data.template import value_text

_CHAT_FIELDS = ("messages", "conversations", "conversation", "prompt")
_RESPONSE_FIELDS: tuple[str, ...] = ("response", "completion", "output")
_ANSWER_FIELDS = ("solution", "answer")  # These serve as the response where a record has no other.


@dataclass(frozen=True)
class Demonstration:
    """One record, with `data.template` and `data.system` applied."""

    prompt: str | Messages  # A chat includes the messages that are trained on.
    response: str  # Only a plain prompt has one.
    tools: list[dict[str, Any]]
    place: str  # Its file and line, for a message.


@dataclass
class Demonstrations:
    """Holds a setting's demonstrations in little memory, and notes on what was skipped or unused."""

    skipped: list[str] = field(default_factory=list)
    unused_fields: dict[str, list[str]] = field(default_factory=dict)  # Keyed by `Source.given`.
    _store: ProblemStore = field(default_factory=ProblemStore)

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, number: int) -> Demonstration:
        stored = self._store[number]
        return Demonstration(stored.prompt, stored.answer, (stored.extra_info or {})["tools"], stored.source)

    def append(self, each: Demonstration) -> None:
        self._store.append(Problem(each.prompt, each.response, each.place, {"tools": each.tools}))


def read_demonstrations(sources: list[Source], config: DataConfig, limit: int | None = None) -> Demonstrations:
    """Read each source's first `limit` rows, or all. A row without a prompt or a response is skipped."""
    read = Demonstrations()
    for source in sources:
        builder, first, first_error = _DemonstrationBuilder(source, config), len(read), None
        for place, record in islice(read_written_records(source, builder.columns), limit):
            if isinstance(built := builder.build(record, place), Demonstration):
                read.append(built)
            else:
                first_error = first_error or missing_field(place, record, built, getattr(config, f"{built}_key"))
                read.skipped.append(f"{place} has no {built}")
        if len(read) == first:
            raise first_error or UserError(f"{source.given} holds no rows.")
        read.unused_fields[source.given] = builder.unused_fields
    return read


class _DemonstrationBuilder:
    def __init__(self, source: Source, config: DataConfig) -> None:
        self._config, self._problems = config, ProblemBuilder(source.name, replace(config, answer_key=None))
        self._is_padded = all(format_suffix(path) in (".parquet", ".arrow") for path in source.files)
        self._chat_fields = [config.prompt_key] if config.prompt_key else _CHAT_FIELDS
        self._response_fields = (config.response_key,) if config.response_key else (*_RESPONSE_FIELDS, *_ANSWER_FIELDS)
        names = *self._chat_fields, *self._response_fields, "tools", "system"
        self._used = {field_name(name.partition(".")[0]) for name in names}
        self.columns = replace(self._problems.columns, texts=self._problems.columns.texts | self._used)

    @property
    def unused_fields(self) -> list[str]:
        return [name for name in self._problems.unused_fields if field_name(name.partition(".")[0]) not in self._used]

    def build(self, record: dict[str, Any], place: str) -> Demonstration | str:
        """Return the record's demonstration, or what it lacks: "prompt" or "response"."""
        problem, config = self._problem(record, place), self._config
        if not problem.prompt:
            return "prompt"
        if isinstance(system := lookup(record, "system"), str) and not is_blank(system):
            config = replace(config, system=system)
        response = self._response(record, problem.prompt, place)
        replies, text = read_replies(response, place, self._is_padded), _as_text(response)
        check_characters(text, "response", place)
        if isinstance(problem.prompt, str) and not (config.chat or replies):
            if config.system:
                owner = "data.system" if self._config.system else f"{place}: `system`"
                raise UserError(f"{owner} needs chat prompts, and these are plain text. Set data.chat=true.")
            return Demonstration(templated_prompt(problem, config), text, [], place) if text else "response"
        messages = [{"role": "user", "content": problem.prompt}] if isinstance(problem.prompt, str) else problem.prompt
        if config.response_key or text:  # The response alone is trained on.
            messages = [message | {"weight": 0} if "weight" in message else message for message in messages]
            messages += replies or [{"role": "assistant", "content": text, "weight": 1}]
        trained = [number for number, message in enumerate(messages) if number and message.get("weight")]
        if not trained or any(_is_empty(messages[number]) for number in trained):
            return "response"
        if any(message["role"] == "user" and _is_empty(message) for message in messages):
            return "prompt"
        opening = as_messages(replace(problem, prompt=messages[: trained[0]]), config)
        tools = read_tools(lookup(record, "tools"), place, self._is_padded)
        return Demonstration([*opening, *messages[trained[0] :]], "", tools, place)

    def _problem(self, record: dict[str, Any], place: str) -> Problem:
        """Return the record's prompt and its other fields. A chat keeps its closing messages."""
        for name in self._chat_fields:
            location = locate(record, name)
            if location and (messages := read_messages(lookup(record, name), place, self._is_padded)):
                # The builder takes a prompt without tool calls, so it gets the chat's text alone.
                text = [{"role": "user", "content": "\n".join(message["content"] for message in messages)}]
                key = self._config.prompt_key or "prompt"
                others = {c: v for c, v in record.items() if c != location[0] and field_name(c) != key}
                return replace(self._problems.build(others | {key: text}, place), prompt=messages)
        return self._problems.build(record, place)

    def _response(self, record: dict[str, Any], prompt: str | Messages, place: str) -> Any:
        """Return the record's response, or None. A chat that holds its last reply takes no gold answer for one."""
        names = self._response_fields
        roles = [] if isinstance(prompt, str) else [message["role"] for message in prompt]
        is_ambiguous = roles[-1:] == ["assistant"] and not self._config.response_key
        if is_ambiguous:
            names = _RESPONSE_FIELDS
        name = next((name for name in names if not is_blank(lookup(record, name))), None)
        if name and is_ambiguous:
            if lookup(record, name) == prompt[-1]["content"]:  # type: ignore[index]
                return None
            raise UserError(
                f"{place} has a chat that ends with a reply, and a `{name}` too. Set data.response_key={name} to "
                "train on that as one more turn, or remove the field."
            )
        return lookup(record, name) if name else None


def _as_text(response: Any) -> str:
    if isinstance(response, list | dict):
        return json.dumps(response, ensure_ascii=False, default=str)
    return "" if response is None else value_text(response)


def _is_empty(message: dict[str, Any]) -> bool:
    return all(is_blank(message.get(key)) for key in ("content", "tool_calls", "reasoning_content"))
