"""Turns records into problems: a prompt, an answer, a worked solution and the record's other columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError, nearest
from megarl.core.placeholders import placeholders
from megarl.core.records import Problem
from megarl.data.answers import answer_in_reply, as_answer, worked_solution
from megarl.data.boxed import last_boxed
from megarl.data.chats import split_prompt
from megarl.data.column_roles import ColumnRoles, Location, first_filled
from megarl.data.fields import PROMPT_FIELDS, field_name, with_plain_names
from megarl.data.reading.gym import ENTRY_COLUMN, GymEntry
from megarl.data.reading.readers import Source, read_written_records
from megarl.data.reading.tables import KnownColumns
from megarl.data.reading.text import check_characters
from megarl.data.store import ProblemStore, new_problem
from megarl.data.template import field_text, fill_template, named_fields

_MAX_CACHED_ROLES = 1000


@dataclass
class ProblemFile:
    """Holds the problems read from one source, and what was skipped or unused."""

    problems: ProblemStore = field(default_factory=ProblemStore)
    skipped: list[str] = field(default_factory=list)  # For each row without a prompt or an answer, where it is.
    unused_fields: list[str] = field(default_factory=list)  # They reach a reward file, but not the prompt.


def read_problems(source: Source, config: DataConfig, needs_answer: bool, limit: int | None = None) -> ProblemFile:
    """Read a source's first `limit` problems, or all. A row without a prompt or a needed answer is skipped."""
    read, first_error = ProblemFile(), None
    builder = ProblemBuilder(source.name, config)
    needs_answer = needs_answer or bool(config.answer_key)
    for place, record in read_written_records(source, builder.columns):
        problem = builder.build(record, place)
        if not problem.prompt or (problem.answer is None and needs_answer and not problem.gym_entry):
            what, named = ("answer", config.answer_key) if problem.prompt else ("prompt", config.prompt_key)
            first_error = first_error or missing_field(place, record, what, named)
            read.skipped.append(f"{place} has no {what}")
        else:
            read.problems.append(problem)
            if len(read.problems) == limit:
                break
    if not read.problems:
        raise first_error or UserError(f"{source.given} holds no problems.")
    read.unused_fields = list(builder.unused_fields)
    return read


def read_responses(source: Source, needs_answer: bool, ignored: list[str]) -> Iterator[tuple[Problem, str]]:
    """Yield each row's problem and its `response`. A prompt is optional: `ignored` gets why one could not be read."""
    builder = ProblemBuilder(source.name, DataConfig())
    for place, record in read_written_records(source, builder.columns):
        plain = with_plain_names(record, place)
        others = {column: value for column, value in record.items() if field_name(column) != "response"}
        try:
            problem = builder.build(others, place)
        except UserError as error:
            problem = builder.build({c: v for c, v in others.items() if field_name(c) not in PROMPT_FIELDS}, place)
            ignored.append(str(error))
        if problem.answer_field is None:  # A chat's closing message may be the response itself, so it gives no answer.
            problem = replace(problem, answer=as_answer(plain.get("answer")))  # A blank one is graded too.
        if not isinstance(plain.get("response"), str) or (problem.answer is None and needs_answer):
            raise UserError(f"{place} needs a `response`, which is text, and an `answer`.")
        yield problem, plain["response"]


class ProblemBuilder:
    """Makes a problem of each record, and notes the fields that nothing uses."""

    def __init__(self, source_name: str, config: DataConfig) -> None:
        self._source_name, self._config = source_name, config
        self._named = named_fields(config.template, config.answer_key)
        self._shows_prompt = any(placeholder.name == "prompt" for placeholder in placeholders(config.template))
        self._roles_by_columns: dict[tuple[str, ...], ColumnRoles] = {}
        self._is_field: dict[str, bool] = {}
        self.unused_fields: dict[str, None] = {}
        usual = KnownColumns()
        self.columns = KnownColumns(
            usual.texts | {field_name(key) for key in [config.prompt_key] if key},
            usual.answers | {field_name(key) for key in [config.answer_key] if key},
            usual.others | {field_name(named.name) for named in self._named if not self._shows_prompt},
        )

    def build(self, record: dict[str, Any], place: str) -> Problem:
        """Return the record's problem, whose prompt is empty and whose answer is None if the record has none."""
        if isinstance(entry := record.get(ENTRY_COLUMN), GymEntry):
            others = {column: value for column, value in record.items() if column != ENTRY_COLUMN}
            return replace(self.build(others, place), gym_entry=entry.pickled)
        roles = self._roles_by_columns.get(tuple(record)) or self._new_roles(record)
        if roles.has_synonyms:
            with_plain_names(record, place)
        written_prompt, prompt_at = first_filled(record, roles.prompts)
        prompt, reply = split_prompt(written_prompt, place) if prompt_at else ("", None)
        raw_answer, answer_at = first_filled(record, roles.answers)
        extra_info = roles.other_columns(record, prompt_at, answer_at)

        answer = as_answer(raw_answer)
        solution, solution_at = first_filled(record, roles.solutions)
        if not answer_at and not self._config.answer_key:
            if boxed := last_boxed(str(solution)):  # Minerva and MATH have it only there.
                answer, raw_answer, answer_at = as_answer(boxed), solution, solution_at
            elif reply:
                answer = answer_in_reply(reply)
        check_characters(answer, "answer", place)

        source = record[roles.source] if roles.source else None
        values = {
            "prompt": prompt,
            "answer": answer,
            "source": str(source or self._source_name),
            "extra_info": extra_info or None,
            "answer_field": answer_at.dotted if answer_at else None,
            "solution": reply or worked_solution(answer, solution, raw_answer, extra_info),
            "raw_answer": raw_answer,
        }
        problem = new_problem(values)
        return self._with_named_fields(problem, roles, prompt_at, place) if self._named else problem

    def _new_roles(self, record: dict[str, Any]) -> ColumnRoles:
        if len(self._roles_by_columns) == _MAX_CACHED_ROLES:
            self._roles_by_columns.clear()
        roles = self._roles_by_columns[tuple(record)] = ColumnRoles(tuple(record), self._config, self._named)
        self.unused_fields |= dict.fromkeys(roles.unused(record, self._shows_prompt))
        return roles

    def _with_named_fields(
        self, problem: Problem, roles: ColumnRoles, prompt_at: Location | None, place: str
    ) -> Problem:
        """Check the fields that the template names. If no column holds a prompt, build it from those fields."""
        is_made_of_fields = not self._shows_prompt and not roles.prompts and not self._config.prompt_key
        if not problem.prompt and not (is_made_of_fields and problem.extra_info):
            return problem
        if prompt_at in roles.named and not isinstance(problem.prompt, str):
            raise UserError(f"data.template names a whole chat in {place}. Write {{prompt}} for its last user message.")
        texts = []
        for placeholder in self._named:
            text = field_text(placeholder, problem.extra_info or {}, place)
            if self._is_field.setdefault(placeholder.name, text is not None) != (text is not None):
                raise UserError(
                    f"data.template names {placeholder.written}, which only some rows have; the first to differ is "
                    f"{place}. Give it to every row."
                )
            if text is not None:
                check_characters(text, placeholder.name, place)
                texts.append(text)
        if not texts and not self._shows_prompt:
            raise UserError(f"data.template must contain {{prompt}}, or name a field that {place} has.")
        if is_made_of_fields and any(map(str.strip, texts)):
            return replace(problem, prompt=fill_template(self._config.template, "", problem))
        return problem


def missing_field(place: str, record: dict[str, Any], what: str, named: str | None) -> UserError:
    """Return the error for a record without `what`, which is "prompt", "answer" or "response"."""
    columns = [field_name(column) for column in record]
    if named and record and field_name(named) not in columns:
        return UserError(f"data.{what}_key: {place} has no {named!r}. Did you mean {nearest(named, columns)}?")
    fields = ", ".join(columns) or "none"
    return UserError(f"{place} has no {what}; its fields are {fields}. Fill it in, or set data.{what}_key.")
