"""Lists the usual names of a record's fields, and looks up a value by name regardless of case and separators."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from megarl.core.errors import UserError

PROMPT_FIELDS = ("prompt", "messages", "question", "problem", "query")
CHOICE_FIELDS = ("choices", "options", "answer_choices", "endings")
ANSWER_FIELDS = (
    "reward_model.ground_truth", "answer", "final_answer", "ground_truth", "metadata.answer", "gt", "golden_answers",
)  # fmt: skip
SOLUTION_FIELDS = ("solution", "canonical_solution", "rationale")
TEXT_FIELDS = ("response", "text", "contents", "passage")  # Used by graded files and by corpora.
ABSENT: Any = object()


@lru_cache(4096)
def field_name(written: str) -> str:
    """Return a name in snake case: `Final Answer `, `final-answer` and `finalAnswer` all give `final_answer`."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", written.strip())).casefold()


def with_plain_names(record: dict[str, Any], place: str) -> dict[str, Any]:
    """Return the record with each name as `field_name` spells it."""
    named = {field_name(name): value for name, value in record.items()}
    for name, value in record.items() if len(named) < len(record) else ():
        if named[field_name(name)] != value:
            raise UserError(f"{place} has two different fields that both mean {field_name(name)}. Rename one.")
    return named


def locate(columns: Collection[str], name: str) -> tuple[str, list[str]] | None:
    """Return the column that a dotted name leads to, as it is written, and the names inside it."""
    if name in columns:
        return name, []
    written = {field_name(str(column)): column for column in columns}
    if field_name(name) in written:
        return written[field_name(name)], []
    first, *inner = name.split(".")
    return (written[field_name(first)], inner) if field_name(first) in written else None


def descend(value: Any, names: list[str]) -> Any:
    """Return what the names lead to inside a value, or ABSENT. A number picks an item of a list."""
    for name in names:
        if isinstance(value, dict) and name in value:
            value = value[name]
        elif isinstance(value, dict):
            value = next((item for key, item in value.items() if field_name(str(key)) == field_name(name)), ABSENT)
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            return ABSENT
    return value


def lookup(record: dict[str, Any], name: str) -> Any:
    """Return the value that a dotted name stands for, or ABSENT."""
    location = locate(record, name)
    return descend(record[location[0]], location[1]) if location else ABSENT


def without(value: Any, names: list[str]) -> Any:
    """Return a copy of a mapping without what the names lead to, and without any mapping that this empties."""
    location = locate(value, names[0]) if isinstance(value, dict) else None
    if not location:
        return value
    rest = dict(value)
    inside = rest.pop(location[0])
    if len(names) > 1 and (inside := without(inside, names[1:])):
        rest[location[0]] = inside
    return rest


def is_blank(value: Any) -> bool:
    """Return whether a value is missing or empty."""
    if isinstance(value, str):
        return not value or value.isspace()
    # pandas writes a missing value as NaN, which alone is not equal to itself.
    return value is None or value is ABSENT or value != value or value == []
