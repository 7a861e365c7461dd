"""Works out which columns hold the prompt, answer, solution and source, once for all records with the same columns."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from megarl.config.schema import DataConfig
from megarl.core.placeholders import Placeholder
from megarl.data.fields import (
    ANSWER_FIELDS,
    PROMPT_FIELDS,
    SOLUTION_FIELDS,
    descend,
    field_name,
    is_blank,
    locate,
    without,
)

_ID = r"(.*_)?(id|idx|index|uid|uuid|qid)"
_PANDAS_INDEX = r"_index_level_\d+_|unnamed:_\d+"
_VERL = r"ability|data_source|reward_model\.style"
_BOOKKEEPING = re.compile(f"{_ID}|{_PANDAS_INDEX}|{_VERL}")


class Location(NamedTuple):
    """Locates a value in a record: its column, the keys inside that column, and both as one dotted name."""

    column: str
    inner: list[str]
    dotted: str


class ColumnRoles:
    """Lists the columns that may hold a record's prompt, answer, solution and source, in order of preference."""

    def __init__(self, columns: tuple[str, ...], config: DataConfig, named: list[Placeholder]) -> None:
        self._columns = columns
        self.has_synonyms = len({field_name(column) for column in columns}) < len(columns)
        self.prompts = self._locations([config.prompt_key] if config.prompt_key else PROMPT_FIELDS)
        self.answers = self._locations([config.answer_key] if config.answer_key else ANSWER_FIELDS)
        self.solutions = self._locations(SOLUTION_FIELDS)
        self.named = self._locations(placeholder.name for placeholder in named)
        self._named_columns = {location.column for location in self.named}
        written = {field_name(column): column for column in columns}
        self.source, self._own_info = written.get("data_source"), written.get("extra_info")

    def other_columns(self, record: dict[str, Any], *used: Location | None) -> dict[str, Any]:
        """Return the row without its source and what is `used`, merged with its own `extra_info`, which wins.

        A column that the template names stays, since the template is filled from these.
        """
        others = record.copy()
        if self.source and self.source not in self._named_columns:
            del others[self.source]
        for location in used:
            if location is None or location.column in self._named_columns:
                continue
            value = others.pop(location.column, None)
            if location.inner and (rest := without(value, location.inner)):
                others[location.column] = rest
        if self._own_info:
            others.update(_as_mapping(others.pop(self._own_info, None)))
        return others

    def unused(self, record: dict[str, Any], shows_prompt: bool) -> list[str]:
        """Return the fields that the prompt, answer, solution and template do not use, apart from ids and the like."""
        prompt, prompt_at = first_filled(record, self.prompts)
        shows_prompt = shows_prompt or prompt_at in self.named
        used = [
            *self.named,
            *self.solutions[:1],
            first_filled(record, self.answers)[1] or next(iter(self.answers), None),
        ]
        if shows_prompt:
            used.append(prompt_at or next(iter(self.prompts), None))
        names = []
        for column, value in record.items():
            used_inside = [location.inner for location in used if location and location.column == column]
            is_copy_of_prompt = shows_prompt and _repeats(column, value, prompt)
            if [] in used_inside or is_copy_of_prompt or column == self._own_info:
                continue
            if not used_inside:
                names.append(column)
            elif isinstance(value, dict):
                used_keys = {field_name(inner[0]) for inner in used_inside}
                names += [f"{column}.{key}" for key in value if field_name(str(key)) not in used_keys]
        return [name for name in names if not _BOOKKEEPING.fullmatch(field_name(name))]

    def _locations(self, names: Iterable[str]) -> list[Location]:
        found = filter(None, (locate(self._columns, name) for name in names))
        return [Location(column, inner, ".".join([column, *inner])) for column, inner in found]


def first_filled(record: dict[str, Any], locations: list[Location]) -> tuple[Any, Location | None]:
    """Return the first value at these locations that is not blank, and its location."""
    for location in locations:
        value = descend(record[location.column], location.inner) if location.inner else record[location.column]
        if not is_blank(value):
            return value, location
    return None, None


def _repeats(column: str, value: Any, prompt: Any) -> bool:
    """Return whether a column is the prompt again, or the bare question that the prompt was made from."""
    if not isinstance(value, str) or field_name(column) not in PROMPT_FIELDS:
        return False
    texts = [descend(message, ["content"]) for message in prompt] if isinstance(prompt, list) else [prompt]
    return any(isinstance(text, str) and value.strip() in text for text in texts)


def _as_mapping(own_info: Any) -> dict[str, Any]:
    """Return a row's own `extra_info` as a mapping. In a table it is JSON text."""
    if isinstance(own_info, dict):
        return own_info
    if isinstance(own_info, str):
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(own_info), dict):
                return parsed
    return {} if is_blank(own_info) else {"extra_info": own_info}
