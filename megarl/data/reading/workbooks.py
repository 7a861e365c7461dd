"""Reads Excel workbooks as the text that their cells show."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from megarl.core.errors import UserError
from megarl.data.fields import field_name
from megarl.data.numbers import number_text
from megarl.data.reading.tables import HEADER_WITHIN, KnownColumns, no_header, table_records

_QUOTED_OR_ESCAPED = re.compile(r'"[^"]*"|\\.')
_ESCAPED_CHARACTER = re.compile(r"_x(?P<code>00[01][0-9A-Fa-f])_")  # How a workbook stores a control character.


def read_workbook(path: Path, columns: KnownColumns) -> Iterator[tuple[str, dict[str, Any]]]:
    """Read the one visible sheet that has a header."""
    import openpyxl  # Slow to import.

    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles and other parts that are not read.
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            sheet, header_row = _find_sheet(path, book, columns)
            rows = _rows(path, sheet, header_row, columns)
            yield from table_records(rows, columns, "Give that column a name, or empty it.")
    except (UserError, MemoryError):
        raise
    except Exception as error:  # A damaged file fails in the zip or XML reader, or anywhere in openpyxl.
        raise UserError(f"{path} is not a readable xlsx file ({error}). Save it again as an Excel workbook.") from error


def _find_sheet(path: Path, book: Any, columns: KnownColumns) -> tuple[Any, int]:
    """Return the only visible sheet that has a header, and the number of its header row."""
    found = []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs record a size that is too small, and rows would be lost.
        if sheet.sheet_state == "visible" and (header_row := _find_header(sheet, columns)):
            found.append((sheet, header_row))
    if not found:
        raise no_header(path)
    if len(found) > 1:
        names = ", ".join(sheet.title for sheet, _ in found)
        raise UserError(f"{path} has several sheets of problems: {names}. Hide the others, or save each as a file.")
    return found[0]


def _find_header(sheet: Any, columns: KnownColumns) -> int | None:
    """Return the first row that names a known column. A lone name is a title if a wider header follows it."""
    lone_name = None
    for number, values in enumerate(islice(sheet.iter_rows(values_only=True), HEADER_WITHIN), 1):
        names = [str(value) for value in values if value is not None and str(value).strip()]
        if columns.count_known(names):
            if len(names) > 1:
                return number
            lone_name = lone_name or number
    return lone_name


def _rows(path: Path, sheet: Any, header_row: int, columns: KnownColumns) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place and cell texts, from the header on. Refuse a date or error as a prompt or answer."""
    essential: list[int] = []
    for number, cells in enumerate(sheet.iter_rows(min_row=header_row), header_row):
        texts = [_cell_text(cell) for cell in cells]
        if number == header_row:
            essential = [n for n, name in enumerate(texts) if field_name(name) in columns.texts | columns.answers]
        for cell in (cells[n] for n in essential if n < len(cells)):
            if cell.data_type == "e":
                raise UserError(f"{path}, cell {cell.coordinate} holds the error {cell.value}. Fix its formula.")
            if cell.value is not None and cell.is_date:
                raise UserError(
                    f"{path}, cell {cell.coordinate} holds a date or a time, which is what Excel makes of 3/4 or 1:2. "
                    "Format the column as text, and type the value again."
                )
        yield f"{path}, row {number}", texts


def _cell_text(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case bool(truth):
            return str(truth).upper()
        case int(number) | float(number):
            return _number_cell_text(number, _QUOTED_OR_ESCAPED.sub("", cell.number_format))
        case datetime.datetime() as moment:
            return str(moment).removesuffix(" 00:00:00")
        case other:
            text = _ESCAPED_CHARACTER.sub(lambda escape: chr(int(escape["code"], 16)), str(other))
            return text.replace("\r\n", "\n")


def _number_cell_text(number: float, number_format: str) -> str:
    """Return a number as text, with its format's percent sign and leading zeros but without its rounding."""
    exact = Decimal(number if isinstance(number, int) else f"{number:.15g}")  # Excel shows 0.1 + 0.2 as 0.3.
    if "%" in number_format:
        return f"{number_text(exact.scaleb(2))}%"
    return number_text(exact).zfill(len(number_format) if set(number_format) == {"0"} else 0)
