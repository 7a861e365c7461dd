"""Reads lines and JSON values from a text file, with errors that name the file and line."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megarl.core.errors import UserError
from megarl.core.text_files import open_text

MAX_LINE = 64 * 2**20  # Characters, in a line or a cell.
MAX_DOCUMENT = 2**31  # Characters in a JSON file that is one value, and so must be held whole.
MAX_DEPTH = 100


def read_lines(path: Path, limit: int = MAX_LINE) -> Iterator[str]:
    """Yield each line of a possibly compressed file, with any line ending changed to a newline."""
    number = 0
    try:
        with open_text(path) as text:
            while line := text.readline(limit + 1):
                number += 1
                if len(line) > limit:
                    raise UserError(f"{path}, line {number} is longer than {limit:,} characters. Split it into rows.")
                yield line.removeprefix("\ufeff")  # The byte-order mark of a file that was appended to another.
    except UnicodeDecodeError as error:
        readable = error.object[: error.start].decode(error.encoding, "replace")
        number += 1 + readable.replace("\r\n", "\n").replace("\r", "\n").count("\n")
        raise UserError(f"{path}, line {number} is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from error
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        raise UserError(f"{path} is damaged or cut short after line {number}: {error}.") from error


def parse_json(text: str | bytes, place: str, decode: Callable[[Any], Any] = json.loads) -> Any:
    """Parse one JSON value, or raise a UserError that names the place."""
    try:
        value = decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc.strip() else ""
        raise UserError(f"{place} is not valid JSON: {error.msg} at {line}column {error.colno}.") from error
    except RecursionError:
        raise UserError(f"{place} is nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        raise UserError(f"{place} is not UTF-8 text, or holds too long a number.") from error
    if isinstance(text, str) and text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise UserError(f"{place} is nested more than {MAX_DEPTH} deep.")
    return value


def parse_json_line(line: str | bytes, place: str, decode: Callable[[Any], Any] = json.loads) -> dict[str, Any]:
    """Parse a line that must hold one JSON object."""
    record = parse_json(line, place, decode)
    if not isinstance(record, dict):
        raise UserError(f"{place} must be one JSON object, not a {type(record).__name__}.")
    return record


def check_characters(value: Any, what: str, place: str) -> None:
    """Refuse a lone surrogate anywhere in a value. JSON can encode one, but a tokenizer cannot."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{place}: the {what} holds a lone surrogate, {value[error.start]!a}. It is half of a "
                "character, such as an emoji, that was cut in two. Remove it."
            ) from error
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            check_characters(item, what, place)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    return bool(containers)
