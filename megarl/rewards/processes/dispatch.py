"""Sends requests to one reward process, and tracks which of them were running when it hung or died."""

import asyncio
import contextlib
from dataclasses import dataclass

from megarl.config.schema import RewardConfig
from megarl.core.records import Score
from megarl.rewards.processes.messages import AWAITING, STARTED
from megarl.rewards.processes.process import RewardProcess

# A timeout is counted in this many ticks rather than by the clock. If a plug-in blocks this event loop, the delay then
# costs a request only one tick.
_TICKS = 20


@dataclass
class Request:
    """An encoded response that is waiting for its score."""

    number: int
    message: bytes
    result: asyncio.Future[Score]

    def resolve(self, score: Score) -> None:
        """Deliver the score to the caller."""
        if not self.result.done():  # The episode may have been cancelled meanwhile.
            self.result.set_result(score)


@dataclass
class Attempt:
    """The progress of a request that was sent to the process."""

    request: Request
    ticks: int = 0
    is_started: bool = False  # The process has begun to score it.
    is_awaiting: bool = False  # Its `async def` reward has reached an `await`.
    was_alone: bool = True  # No other request has overlapped with it.

    @property
    def timed_out(self) -> bool:
        """Whether it has run for longer than `reward.timeout_seconds`."""
        return self.ticks > _TICKS

    @property
    def caused_failure(self) -> bool:
        """Whether nothing but this request can have caused its failure."""
        return self.is_started and self.was_alone


class Dispatcher:
    """Feeds requests to a running process until a request times out or the process dies.

    A request is sent only when all earlier ones have finished or are awaiting something, so a plain function gets
    one at a time, and no request spends its timeout waiting in a queue.
    """

    def __init__(self, process: RewardProcess, config: RewardConfig) -> None:
        self._process, self._config = process, config
        self._running: dict[int, Attempt] = {}
        self._timed_out: list[Attempt] = []
        self._can_send = asyncio.Event()
        self._sender: asyncio.Task[None] | None = None

    async def score_queue(self, requests: asyncio.Queue[Request]) -> list[Attempt]:
        """Score requests until something fails, let the others finish, and return the attempts that failed."""
        self._sender = asyncio.create_task(self._send_all(requests))
        try:
            return await self._watch()
        finally:
            self._stop_sending()

    async def score_one(self, request: Request) -> Attempt | None:
        """Score the request by itself, and return the attempt if it failed."""
        self._send(request)
        return next(iter(await self._watch()), None)

    async def _send_all(self, requests: asyncio.Queue[Request]) -> None:
        while True:
            request = await requests.get()
            if not request.result.done():
                self._send(request)
                await self._can_send.wait()

    def _send(self, request: Request) -> None:
        for other in self._running.values():
            other.was_alone = False
        self._running[request.number] = Attempt(request, was_alone=not self._running)
        self._can_send.clear()
        self._process.send(request.message)

    def _stop_sending(self) -> None:
        if self._sender:
            self._sender.cancel()
            self._sender = None

    def _is_active(self) -> bool:
        return bool(self._sender or self._running)

    async def _watch(self) -> list[Attempt]:
        """Receive replies until no request is left or the process dies, and return the unfinished attempts."""
        receiver = asyncio.create_task(self._receive_all())
        try:
            while self._is_active():
                await asyncio.wait([receiver], timeout=self._config.timeout_seconds / _TICKS)
                if receiver.done():
                    break
                self._tick()
        finally:
            receiver.cancel()
        return [*self._timed_out, *self._running.values()]

    def _tick(self) -> None:
        for number, attempt in list(self._running.items()):
            attempt.ticks += 1
            if attempt.timed_out:
                self._timed_out.append(self._running.pop(number))
                self._stop_sending()

    async def _receive_all(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):  # The process died.
            while self._is_active():
                number, event = await self._process.receive()
                if attempt := self._running.get(number):
                    self._record(attempt, event)

    def _record(self, attempt: Attempt, event: str | Score) -> None:
        if isinstance(event, Score):
            del self._running[attempt.request.number]
            attempt.request.resolve(event)
        elif event == AWAITING:
            attempt.is_awaiting = True
        elif event == STARTED:
            attempt.is_started = True
            return
        is_free = all(other.is_awaiting for other in self._running.values())
        if is_free and len(self._running) < self._config.concurrency:
            self._can_send.set()
