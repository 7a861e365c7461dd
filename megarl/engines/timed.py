"""Measures how long an engine is busy."""

import time
from collections.abc import Awaitable

from megarl.core.records import Ints, Row, Sampling
from megarl.envs.environment import Sampler


class TimedSampler:
    """Wraps an engine, and adds up the wall time during which at least one request is in flight."""

    def __init__(self, engine: Sampler) -> None:
        self._engine = engine
        self._in_flight, self._last_change, self._busy_seconds = 0, 0.0, 0.0
        self._is_paused = False

    async def prefill(self, prompt_ids: Ints) -> None:
        await self._timed(self._engine.prefill(prompt_ids))

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        return await self._timed(self._engine.generate(prompt_ids, sampling, seed))

    def set_paused(self, is_paused: bool) -> None:
        """Say whether the engine is paused, in which case waiting requests do not make it busy."""
        self._change_in_flight(0)
        self._is_paused = is_paused

    def pop_busy_seconds(self) -> float:
        """Return the engine's busy time since the last call, and reset it."""
        self._change_in_flight(0)
        seconds, self._busy_seconds = self._busy_seconds, 0.0
        return seconds

    async def _timed[T](self, request: Awaitable[T]) -> T:
        self._change_in_flight(1)
        try:
            return await request
        finally:
            self._change_in_flight(-1)

    def _change_in_flight(self, change: int) -> None:
        now = time.monotonic()
        if self._in_flight and not self._is_paused:
            self._busy_seconds += now - self._last_change
        self._in_flight += change
        self._last_change = now
