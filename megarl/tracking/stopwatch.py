"""A step's wall time, by phase."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megarl.core.records import Metrics


class Stopwatch:
    def __init__(self, on_phase: Callable[[str], None]) -> None:
        self._on_phase, self._started = on_phase, time.monotonic()
        self._phases: Metrics = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._on_phase(name)
        started = time.monotonic()
        yield
        self._phases[f"time/{name}"] = time.monotonic() - started

    def metrics(self) -> Metrics:
        return {"time/step": time.monotonic() - self._started, **self._phases}
