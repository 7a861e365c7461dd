"""Sending the libraries' output to log files, so that the terminal shows only the run."""

import faulthandler
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


def redirect_output(path: Path) -> None:
    """Everything this process and its children print goes to `path`, also from C."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _flush()
    with path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(2)


@contextmanager
def output_to(path: Path) -> Iterator[TextIO]:
    """Redirect for the length of the block, which is given the terminal."""
    with os.fdopen(os.dup(1), "w", errors="replace") as terminal, os.fdopen(os.dup(2), "w") as errors:
        redirect_output(path)
        try:
            yield terminal
        finally:
            _flush()
            os.dup2(terminal.fileno(), 1)
            os.dup2(errors.fileno(), 2)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keeps standard output for JSON alone, whatever libraries and reward processes print meanwhile."""
    _flush()
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        try:
            yield
        finally:
            _flush()
            os.dup2(output.fileno(), 1)


def tail(path: Path, lines: int = 15) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 8192, 0))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
