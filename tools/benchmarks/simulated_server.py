"""A model of an inference server's speed, on an event loop whose clock skips over every wait."""

import asyncio
import heapq
import selectors
from itertools import count
from typing import Any

import numpy as np

from megarl.core.records import Ints, Row, Sampling

DECODE_SECONDS = 0.02  # For one token of every running request.
DECODE_SECONDS_PER_REQUEST = 0.0001  # Added to that for each running request.
PREFILL_TOKENS_PER_SECOND = 20_000


class SimulatedClock(selectors.SelectSelector):
    """A selector that moves its own time forward instead of waiting."""

    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("Every task waits, and nothing will wake any.")
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop that runs on a `SimulatedClock`."""

    def __init__(self) -> None:
        self._clock = SimulatedClock()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


class SimulatedServer:
    """Decodes up to `concurrency` requests as one batch, each to its `max_new_tokens`. A prefill stalls the batch."""

    def __init__(self, version: int, concurrency: int) -> None:
        self.version = version
        self.busy_seconds = 0.0  # The time during which it had a request, and was not paused.
        self.seeds: list[int | None] = []  # Those of its requests.
        self._decoded = 0.0  # The number of decode steps so far.
        self._stall_seconds = 0.0
        self._running: list[tuple[float, int, float, asyncio.Future[None]]] = []  # End, order, start minus prompt.
        self._order, self._slots = count(), asyncio.Semaphore(concurrency)
        self._is_paused, self._updated_at = False, 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def prefill(self, prompt_ids: Ints) -> None:
        self._advance()
        self._stall_seconds += len(prompt_ids) / PREFILL_TOKENS_PER_SECOND
        self._advance()

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        """Return a row of zeros. Its `versions` has one entry, which is the oldest version that sampled a token."""
        self.seeds.append(seed)
        async with self._slots:
            return await self._decode(prompt_ids, sampling)

    async def _decode(self, prompt_ids: Ints, sampling: Sampling) -> Row:
        self._advance()
        done, version = asyncio.Future[None](), self.version + self._is_paused
        end, origin = self._decoded + sampling.max_new_tokens, self._decoded - len(prompt_ids)
        heapq.heappush(self._running, (end, next(self._order), origin, done))
        self._advance()
        await done
        return Row(prompt_ids, np.broadcast_to(np.int32(0), sampling.max_new_tokens), versions=np.array([version]))

    async def release(self) -> None:
        self._advance()
        self._is_paused = True
        self._advance()

    async def end_update(self) -> None:
        """Take the next version's weights, and compute the KV cache of the unfinished requests again."""
        self._advance()
        self._is_paused, self.version = False, self.version + 1
        self._stall_seconds = (
            sum(self._decoded - origin for _, _, origin, _ in self._running) / PREFILL_TOKENS_PER_SECOND
        )
        self._advance()

    async def wait_until_lost(self) -> None:
        await asyncio.Event().wait()

    def _advance(self) -> None:
        """Account for the time since the last call, end the finished requests, and set a timer for the next."""
        loop = asyncio.get_running_loop()
        seconds, self._updated_at = loop.time() - self._updated_at, loop.time()
        if self._timer:
            self._timer.cancel()
        if self._is_paused or not self._running:
            return
        stalled = min(seconds, self._stall_seconds)
        self.busy_seconds += seconds
        self._stall_seconds -= stalled
        self._decoded += (seconds - stalled) / self._step_seconds()
        while self._running and self._running[0][0] <= self._decoded + 1e-3:
            if not (done := heapq.heappop(self._running)[-1]).done():
                done.set_result(None)
        if self._running:
            wait = self._stall_seconds + (self._running[0][0] - self._decoded) * self._step_seconds()
            self._timer = loop.call_later(wait, self._advance)

    def _step_seconds(self) -> float:
        return DECODE_SECONDS + DECODE_SECONDS_PER_REQUEST * len(self._running)
