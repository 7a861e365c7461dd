"""Redirecting libraries' output to log files, so that the terminal shows only the run's progress."""

import faulthandler
import io
import os
import select
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO


class _TerminalOrLog(io.FileIO):
    """A file that writes to the terminal, and to the log once the terminal is gone, as after `| head`."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            os.dup2(1, self.fileno())
        with suppress(OSError):  # The log's disk is full. The next save says so.
            return super().write(data)
        return len(data)


def redirect_output(path: Path) -> None:
    """Append everything that this process and its children print to `path`, including output from C code."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _flush()
    with path.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(2)


@contextmanager
def output_to(path: Path) -> Iterator[TextIO]:
    """Redirect all output to `path` within the block, and yield a stream that still writes to the terminal."""
    output = io.BufferedWriter(_TerminalOrLog(os.dup(1), "w"))
    with io.TextIOWrapper(output, errors="replace") as terminal, os.fdopen(os.dup(2), "w") as errors:
        redirect_output(path)
        try:
            yield terminal
        finally:
            _flush()
            for number, saved in ((1, terminal), (2, errors)):
                if _has_reader(saved):  # Otherwise a last message would fail, and change the exit status.
                    os.dup2(saved.fileno(), number)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Send standard output to standard error within the block, so that libraries cannot corrupt `--json` output."""
    _flush()
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        try:
            yield
        finally:
            _flush()
            os.dup2(output.fileno(), 1)


def tail(path: Path, lines: int = 15) -> str:
    """Return the last lines of a log, for an error message."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 8192, 0))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])


def _has_reader(file: TextIO) -> bool:
    poll = select.poll()
    poll.register(file, select.POLLERR | select.POLLHUP)
    return not poll.poll(0)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # The reader is gone. The buffered text goes to the descriptor's next target.
            stream.flush()
