"""The prompts that one worker is playing. This is the worker's side of `dispatch.py`."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from megarl.core.errors import RunError
from megarl.envs.environment import Sampler
from megarl.rollout.group_sampler import GroupSampler, Load
from megarl.rollout.summaries import GroupSummary
from megarl.rollout.tasks import Assignment

type Play = Callable[[Assignment, Sampler], Awaitable[list[GroupSummary]]]


class PlayingPrompts:
    """Plays prompts in the background with `play`, and holds their groups until the coordinator collects them."""

    def __init__(self, play: Play) -> None:
        self.load, self._play = Load(), play
        self._running: set[asyncio.Task[Any]] = set()
        self._finished: asyncio.Queue[tuple[int, asyncio.Task[list[GroupSummary]]]] = asyncio.Queue()
        self._is_abandoned = False

    def start(self, ticket: int, assignment: Assignment, servers: Sequence[Sampler]) -> None:
        """Begin to play a prompt's episodes on these servers. `collect` returns its groups under `ticket`."""
        if self._is_abandoned:
            return
        sampler = GroupSampler(servers, assignment.prompt.samples, self.load)

        async def play() -> list[GroupSummary]:
            return await self._play(assignment, sampler)

        def finish(task: asyncio.Task[list[GroupSummary]]) -> None:
            if not self._is_abandoned:
                sampler.close()
                self._finished.put_nowait((ticket, task))

        self.track(play()).add_done_callback(finish)

    async def collect(self) -> dict[int, list[GroupSummary]]:
        """Wait until a prompt has finished, and return the groups of all that have. Raise if one of them failed."""
        finished = [await self._finished.get()]
        finished += [self._finished.get_nowait() for _ in range(self._finished.qsize())]
        if any(task.cancelled() for _, task in finished):
            raise RunError("rollout.environment failed: it let a CancelledError escape from `run`.")
        return {ticket: task.result() for ticket, task in finished}

    def track[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` as a task that `abandon` cancels."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def abandon(self) -> None:
        """Cancel everything that is running, and start nothing more."""
        self._is_abandoned = True
        for task in self._running:
            task.cancel()
