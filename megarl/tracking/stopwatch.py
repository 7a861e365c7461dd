"""Measuring a step's wall-clock time, phase by phase."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from megarl.core.records import Metrics


class Stopwatch:
    """Times one step from its construction. `on_phase` is called with each phase's name as that phase starts."""

    def __init__(self, on_phase: Callable[[str], None]) -> None:
        self._on_phase, self._started = on_phase, time.monotonic()
        self._phases: Metrics = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Record the duration of the block as `time/NAME`."""
        self._on_phase(name)
        started = time.monotonic()
        yield
        self._phases[f"time/{name}"] = time.monotonic() - started

    def metrics(self) -> Metrics:
        """Return the seconds since construction as `time/step`, and the seconds of each finished phase."""
        return {"time/step": time.monotonic() - self._started, **self._phases}
