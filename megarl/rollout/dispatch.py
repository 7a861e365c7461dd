"""Deciding which server samples which prompt, by the servers' load.

A prompt's seeds come from its place in the data, so they do not depend on the server that takes it.
"""

import asyncio
import heapq
import math
from collections import deque
from collections.abc import Coroutine, Sequence
from itertools import count, cycle
from typing import Any

from megarl.envs.registry import max_concurrent_episodes
from megarl.planning.job import Job
from megarl.rollout.summaries import GroupSummary
from megarl.rollout.tasks import Assignment
from megarl.rollout.worker import Dealt, WorkerHandle

type Played = asyncio.Future[list[GroupSummary]]  # A prompt's groups, with its primary group first.


class Dispatcher:
    """Sends each prompt to the server with the least load. While all are full, prompts wait for the first free one.

    A prompt's episodes share one server and its KV cache, unless other servers would be left idle.
    """

    def __init__(self, workers: Sequence[WorkerHandle], capacity: float) -> None:
        """A server is full while its `Load` is `capacity` or more. With no limit, prompts are simply dealt in turn."""
        self._workers, self._capacity, self._follows_load = workers, capacity, capacity < math.inf
        self._tickets = count()
        self._results: dict[int, Played] = {}  # By ticket, until the prompt has finished.
        self._waiting: deque[Dealt] = deque()
        self._dealing = asyncio.Lock()  # Each round must see the load that the one before it made.
        self._fed: set[int] = set()  # The workers that `_feed` is running for.
        self._collectors: dict[int, asyncio.Task[None]] = {}  # By worker.
        self._tasks: set[asyncio.Task[None]] = set()  # asyncio keeps only weak references.
        self._failure: Exception | None = None

    @classmethod
    def for_job(cls, job: Job, workers: Sequence[WorkerHandle]) -> "Dispatcher":
        # The local engine's rounding depends on which requests share a batch, so timing must not decide that.
        if len(workers) == 1 or (job.engine == "local" and job.deterministic):
            return cls(workers, math.inf)
        episodes = max_concurrent_episodes(job.config) or job.concurrency
        return cls(workers, min(episodes, job.concurrency))

    def play(self, assignments: Sequence[Assignment]) -> list[Played]:
        """Queue the prompts, and return a future for each. If one fails, all that have not finished get its error."""
        if self._failure:
            raise self._failure
        prompts = [Dealt(next(self._tickets), assignment) for assignment in assignments]
        self._results |= {prompt.ticket: asyncio.Future() for prompt in prompts}
        self._waiting += prompts
        self._in_background(self._deal())
        return [self._results[prompt.ticket] for prompt in prompts]

    async def _deal(self) -> None:
        """Spread the waiting prompts over all servers, and leave the rest to each server as it has room."""
        async with self._dealing:
            if not self._waiting:
                return
            loads = [0] * len(self._workers)
            if self._follows_load:
                loads = await asyncio.gather(*(worker.wait_for_room.remote(math.inf) for worker in self._workers))
            hands = self._take(dict(enumerate(loads)))
            if self._follows_load:
                self._share_with_idle_servers(hands, loads)
            await asyncio.gather(*(self._send(number, hand) for number, hand in hands.items()))
        if self._waiting:
            for number in set(range(len(self._workers))) - self._fed:
                self._fed.add(number)
                self._in_background(self._feed(number))

    async def _feed(self, number: int) -> None:
        """Send a server more prompts whenever it has room, until none is waiting."""
        while self._waiting:
            load = await self._workers[number].wait_for_room.remote(self._capacity)
            await self._send(number, self._take({number: load}).get(number, []))
        self._fed.remove(number)

    def _take(self, loads: dict[int, int]) -> dict[int, list[Dealt]]:
        """Take waiting prompts for the servers with these loads, each for the least loaded, until all are full."""
        hands: dict[int, list[Dealt]] = {}
        heap = sorted((load, number) for number, load in loads.items())
        while self._waiting and heap[0][0] < self._capacity:
            (load, number), prompt = heap[0], self._waiting.popleft()
            hands.setdefault(number, []).append(prompt)
            heapq.heapreplace(heap, (load + prompt.assignment.prompt.samples, number))
        return hands

    def _share_with_idle_servers(self, hands: dict[int, list[Dealt]], loads: list[int]) -> None:
        """Give each server that got no prompt, and has less than half a group's load, a share of one."""
        prompts = [prompt for hand in hands.values() for prompt in hand]
        others = sorted(set(range(len(loads))) - hands.keys(), key=loads.__getitem__)
        for number, prompt in zip(others, cycle(prompts), strict=False):
            samples = prompt.assignment.prompt.samples
            if loads[number] < samples / 2 and len(prompt.helpers) + 1 < samples:
                prompt.helpers.append(self._workers[number])

    async def _send(self, number: int, hand: list[Dealt]) -> None:
        if hand:
            if number not in self._collectors:
                self._collectors[number] = self._in_background(self._collect(self._workers[number]))
            await self._workers[number].play.remote(hand)

    async def _collect(self, worker: WorkerHandle) -> None:
        while True:
            for ticket, groups in (await worker.collect.remote()).items():
                if (result := self._results.pop(ticket, None)) and not result.done():
                    result.set_result(groups)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._pass_on_failure)
        return task

    def _pass_on_failure(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._failure = self._failure or error
            self._waiting.clear()
            while self._results:
                if not (result := self._results.popitem()[1]).done():
                    result.set_exception(self._failure)
