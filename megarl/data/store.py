"""Stores a list of problems in little memory, however many columns they have."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from megarl.core.errors import RunError
from megarl.core.files import explain_write_error
from megarl.core.records import Problem

MEMORY_BYTES = 16 * 2**20
_BATCH = 32


def new_problem(values: dict[str, Any]) -> Problem:
    """Return `Problem(**values)` the way that pickle makes it. A frozen class's constructor is several times slower."""
    problem = object.__new__(Problem)
    problem.__dict__.update(values)
    return problem


class ProblemStore(Sequence[Problem]):
    """Keeps problems pickled in batches, and spills them to an unnamed temporary file beyond `MEMORY_BYTES`."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()  # Threads share the file's position.
        self._offsets = [0]  # The byte offset of each written batch, and of the next one.
        self._unwritten: list[dict[str, Any]] = []
        self._last_read: tuple[int, list[dict[str, Any]]] = -1, []  # Callers often ask for neighbours.

    def append(self, problem: Problem) -> None:
        """Add a problem at the end."""
        self._unwritten.append(vars(problem))
        if len(self._unwritten) == _BATCH:
            self._write_batch()

    def __len__(self) -> int:
        return (len(self._offsets) - 1) * _BATCH + len(self._unwritten)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | list[Problem]:
        picked = range(len(self))[index]
        if isinstance(picked, range):
            return [self[number] for number in picked]
        return new_problem(self._read_batch(picked // _BATCH)[picked % _BATCH])

    def __iter__(self) -> Iterator[Problem]:
        for number in range(len(self._offsets)):
            yield from map(new_problem, self._read_batch(number))

    def _read_batch(self, number: int) -> list[dict[str, Any]]:
        if number == len(self._offsets) - 1:
            return self._unwritten
        with self._lock:
            if self._last_read[0] != number:
                self._file.seek(self._offsets[number])
                batch = self._file.read(self._offsets[number + 1] - self._offsets[number])
                self._last_read = number, pickle.loads(batch)
            return self._last_read[1]

    def _write_batch(self) -> None:
        try:
            with self._lock:
                self._file.seek(self._offsets[-1])
                size = self._file.write(pickle.dumps(self._unwritten))
                self._file.flush()
        except OSError as error:
            cause = explain_write_error(Path(tempfile.gettempdir()), error)
            raise RunError(f"{cause} A large data set is kept there while it is used. TMPDIR moves it.") from error
        self._offsets.append(self._offsets[-1] + size)
        self._unwritten = []
