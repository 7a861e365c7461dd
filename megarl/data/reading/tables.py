"""Turns a table's rows into records. No cell is parsed as a number, so `007`, `NA` and `4,5` stay as written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from megarl.core.errors import UserError
from megarl.data.fields import ANSWER_FIELDS, PROMPT_FIELDS, TEXT_FIELDS, field_name
from megarl.data.reading.cells import restore_cell

HEADER_WITHIN = 50  # The header must be among this many first rows.


@dataclass(frozen=True)
class KnownColumns:
    """Holds the column names that a reader looks for, as `field_name` spells them. They tell a header from a title."""

    texts: frozenset[str] = frozenset([*PROMPT_FIELDS, *TEXT_FIELDS])
    answers: frozenset[str] = frozenset(ANSWER_FIELDS)
    others: frozenset[str] = frozenset(["context"])

    def count_known(self, cells: Iterable[str]) -> int:
        """Return how many of these cells name a column that marks a header."""
        return sum(name in self.texts or name in self.others or name == "answer" for name in map(field_name, cells))


def no_header(where: object) -> UserError:
    """Return the error for a table whose header was not found."""
    return UserError(
        f"{where}: none of its first lines is a header with a column such as `prompt` or `question`. "
        "Add one, or set data.prompt_key."
    )


def table_records(
    rows: Iterator[tuple[str, list[str]]], columns: KnownColumns, advice: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Turn rows, the first of which is the header, into records. `advice` ends the error for too many cells."""
    place, header = next(rows)
    header = [name.strip() for name in header]
    if twice := next((name for name in filter(None, header) if header.count(name) > 1), None):
        raise UserError(f"{place} has two columns named {twice}. Rename one.")
    width = max(number for number, name in enumerate(header, 1) if name)
    del header[width:]
    restorable = [name for name in header if name and field_name(name) not in columns.texts]
    for place, written in rows:
        cells = list(map(str.strip, written))
        if len(cells) != width:
            if any(cells[width:]):
                raise UserError(f"{place} has more cells than the header. {advice}")
            cells = cells[:width] + [""] * (width - len(cells))
        if cells == header:
            yield place, {}  # A repeated header becomes an empty record, which is skipped and counted.
        elif any(cells):
            record: dict[str, Any] = dict(zip(header, cells, strict=True))
            record.pop("", None)
            for name in restorable:
                cell = record[name]
                # As an answer, `[0, 1]` is an interval. Only quotes show a list of accepted answers.
                if cell and cell[0] in "[{" and ("'" in cell or field_name(name) not in columns.answers):
                    record[name] = restore_cell(cell)
            yield place, record
