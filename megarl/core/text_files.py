"""Opening a user's text file, whatever its compression and Unicode encoding."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from xopen import xopen


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file, compressed or not, that holds UTF-8, UTF-16 or UTF-32. Reading other bytes raises UnicodeError."""
    # Without a file name, xopen detects compression from the contents. Browsers unpack downloads but keep the `.gz`.
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as stored, xopen(stored, "rb", threads=0) as unpacked:
        stream: Any = unpacked  # Its declared type lacks `peek`.
        yield io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)))
