"""Reads CSV and TSV files, finding their header and delimiter."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from megarl.core.errors import UserError
from megarl.data.reading.shards import format_suffix
from megarl.data.reading.tables import HEADER_WITHIN, KnownColumns, no_header, table_records
from megarl.data.reading.text import MAX_LINE, read_lines

_QUOTING_SAMPLE_ROWS = 1000  # How many rows are examined to tell whether a TSV quotes its cells.


def read_delimited(path: Path, columns: KnownColumns) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the records below the header. Any lines above it are taken for a title, and skipped."""
    csv.field_size_limit(MAX_LINE)
    above, separator = _find_header(path, columns)
    rows = _tab_separated_rows(path, above) if separator == "\t" else _rows(path, above, separator)
    name = str(path)
    places = ((f"{name}, line {number}", cells) for number, cells in rows)
    return table_records(places, columns, f"Put quotes around a cell that holds {separator!r}.")


class _BadQuotes(UserError):
    """A row's quotes are unbalanced."""

    def __init__(self, path: Path, line: int, error: csv.Error) -> None:
        super().__init__(f"{path}, line {line}: {error}. Close each quoted cell, and double the quotes inside it.")
        self.line = line


def _find_header(path: Path, columns: KnownColumns) -> tuple[int, str]:
    """Return the number of lines above the first one that names a known column, and the separator that shows it.

    Column names decide, since `csv.Sniffer` counts characters and mistakes commas and bars in the text for separators.
    """
    lines = list(islice(read_lines(path), HEADER_WITHIN))
    separators = "\t,;|" if format_suffix(path) == ".tsv" else ",;\t|"
    lone_name = None
    for number, line in enumerate(lines):
        splits = {separator: next(_lenient_rows([line], separator)) for separator in separators}
        separator = max(splits, key=lambda option: (columns.count_known(splits[option]), len(splits[option])))
        if not columns.count_known(splits[separator]):
            continue
        if sum(bool(cell.strip()) for cell in splits[separator]) == 1:
            lone_name = lone_name or (number, separator)
        # A lone `Question` is a title if a wider table follows it. If not, this line is in a cell of its one column.
        elif not lone_name or _is_table(lines[number + 1 :], separator):
            return number, separator
    if not lone_name:
        raise no_header(path)
    return lone_name


def _is_table(lines: list[str], separator: str) -> bool:
    """Return whether there are rows, and at least half of them have several cells."""
    has_several_cells = [len(cells) > 1 for cells in _lenient_rows(lines, separator) if any(cells)]
    return any(has_several_cells) and 2 * sum(has_several_cells) >= len(has_several_cells)


def _lenient_rows(lines: list[str], separator: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _rows(path: Path, above: int, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row after the first `above` lines, with the number of the line that it starts on."""
    lines = islice(read_lines(path), above, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, **dialect)
    number = above + 1
    try:
        for cells in reader:
            yield number, cells
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise _BadQuotes(path, number, error) from error


def _tab_separated_rows(path: Path, above: int) -> Iterator[tuple[int, list[str]]]:
    """Yield a TSV's rows like `_rows`, deciding whether its quotes delimit cells or are part of the text.

    Spreadsheets quote a TSV's cells, and most other programs do not. Quotes count as text from the first row in which
    they are unbalanced or would swallow other rows.
    """
    width, is_quoted = 0, False
    try:
        for number, cells in _rows(path, above, "\t"):
            width = width or len(cells)
            if not is_quoted and _spans_rows(cells, width):
                is_quoted = _is_written_with_quotes(path, above, width)
                if not is_quoted:
                    break
            yield number, cells
        else:
            return
    except _BadQuotes as error:
        if not width or _is_written_with_quotes(path, above, width):
            raise
        number = error.line
    yield from _rows(path, number - 1, "\t", quoting=csv.QUOTE_NONE)


def _spans_rows(cells: list[str], width: int) -> bool:
    """Return whether a quoted cell runs from one row into another, over lines that are mostly whole rows."""
    text = "\t".join(cells)
    if "\n" not in text:
        return False
    lines = [line.split("\t") for line in text.split("\n") if line.strip()]
    has_several_cells = [sum(bool(cell.strip()) for cell in line) > 1 for line in lines]
    whole_rows = sum(len(line) == width for line in lines)
    return len(lines) > 1 and has_several_cells[0] and has_several_cells[-1] and 2 * whole_rows > len(lines)


def _is_written_with_quotes(path: Path, above: int, width: int) -> bool:
    """Return whether the first rows have quoting that stray quotes cannot explain."""
    lines = list(islice(read_lines(path), above, above + _QUOTING_SAMPLE_ROWS))
    written = [cell.strip() for line in lines for cell in line.split("\t")]
    if '"' in lines[0] or any(cell[:1] == cell[-1:] == '"' and '""' in cell[1:-1] for cell in written):
        return True
    with suppress(_BadQuotes):
        for _, cells in islice(_rows(path, above, "\t"), _QUOTING_SAMPLE_ROWS):
            if any("\t" in cell or "\n" in cell for cell in cells) and not _spans_rows(cells, width):
                return True
    return False
