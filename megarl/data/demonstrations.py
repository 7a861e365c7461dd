"""Turns records into demonstrations for supervised training: a whole chat, or a plain prompt and its response."""

from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError
from megarl.core.records import Messages, Problem
from megarl.data.fields import field_name, is_blank, locate, lookup
from megarl.data.messages import read_messages, read_tools
from megarl.data.problems import ProblemBuilder, missing_field
from megarl.data.prompts import as_messages, templated_prompt
from megarl.data.reading.readers import Source, read_written_records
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
        problem = self._problem(record, place)
        if not problem.prompt:
            return "prompt"
        response = self._response(record, problem.prompt)
        replies, text = read_messages(response, place), "" if response is None else value_text(response)
        check_characters(text, "response", place)
        if isinstance(problem.prompt, str) and not (self._config.chat or replies):
            if self._config.system:
                raise UserError("data.system needs chat prompts, and these are plain text. Set data.chat=true.")
            prompt = templated_prompt(problem, self._config)
            return Demonstration(prompt, text, [], place) if text else "response"
        system = lookup(record, "system")
        config = replace(self._config, system=system) if isinstance(system, str) and system else self._config
        messages = as_messages(problem, config)
        if config.response_key or text:  # The response alone is trained on.
            messages = [message | {"weight": 0} if "weight" in message else message for message in messages]
            messages += replies or ([{"role": "assistant", "content": text, "weight": 1}] if text else [])
        if not any(message.get("weight") for message in messages[1:]):
            return "response"
        return Demonstration(messages, "", read_tools(lookup(record, "tools"), place), place)

    def _problem(self, record: dict[str, Any], place: str) -> Problem:
        """Return the record's prompt and its other fields. A chat keeps its closing messages."""
        for name in self._chat_fields:
            if (location := locate(record, name)) and (messages := read_messages(lookup(record, name), place)):
                others = {column: value for column, value in record.items() if column != location[0]}
                return Problem(messages, None, "", others)
        return self._problems.build(record, place)

    def _response(self, record: dict[str, Any], prompt: str | Messages) -> Any:
        """Return the record's response, or None. A chat that has replies does not take a gold answer for one more."""
        names, roles = self._response_fields, [] if isinstance(prompt, str) else [each["role"] for each in prompt]
        if "assistant" in roles and not self._config.response_key:
            names = () if roles[-1] == "assistant" else _RESPONSE_FIELDS
        return next((value for name in names if not is_blank(value := lookup(record, name))), None)
