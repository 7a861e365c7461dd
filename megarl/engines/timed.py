"""How long an engine has had work."""

import time
from collections.abc import Awaitable

from megarl.core.records import Ints, Row, Sampling
from megarl.envs.environment import Sampler


class TimedSampler:
    def __init__(self, engine: Sampler) -> None:
        self._engine, self._requests, self._since, self._seconds = engine, 0, 0.0, 0.0

    async def prefill(self, prompt_ids: Ints) -> None:
        await self._timed(self._engine.prefill(prompt_ids))

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        return await self._timed(self._engine.generate(prompt_ids, sampling, seed))

    def take_seconds(self) -> float:
        """Those since the last call in which any request was under way."""
        self._count(0)
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    async def _timed[T](self, request: Awaitable[T]) -> T:
        self._count(1)
        try:
            return await request
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        now = time.monotonic()
        self._seconds += now - self._since if self._requests else 0
        self._requests, self._since = self._requests + change, now
