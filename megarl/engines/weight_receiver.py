"""The engine's end of a weight sync, which turns what many trainer ranks send into one request at a time."""

import asyncio

from megarl.core.errors import RunError
from megarl.core.records import GroupAddress
from megarl.engines.interface import Engine
from megarl.engines.pool import BucketOrder


class WeightReceiver:
    """Feeds one engine the buckets of a weight update, from either transport."""

    def __init__(self, engine: Engine, tp: int, timeout_seconds: float) -> None:
        """`timeout_seconds` is how long one trainer rank may keep the others beside this engine waiting."""
        self._engine, self._tp, self._timeout_seconds = engine, tp, timeout_seconds
        self._groups: list[str] = []
        self._order: BucketOrder = []
        self._receiving: asyncio.Task[None] | None = None
        self._handles: dict[int, str] = {}  # Those that have arrived for the next request, by TP rank.

    def reset(self) -> None:
        """Give up the update in progress, so that no more of it reaches the server that replaces this one."""
        if self._receiving:
            self._receiving.cancel()
        self._handles = {}

    async def join_groups(self, addresses: list[GroupAddress], rank: int, order: BucketOrder) -> None:
        """Join each pipeline stage's process group, with the engine's TP ranks counting up from `rank`."""
        self._groups, self._order = [address.name for address in addresses], order
        for address in addresses:  # Joining blocks a server, so all must do it in the same order.
            await self._engine.join_group(address, rank)

    async def receive(self, version: int) -> None:
        """Receive and load all the buckets of one update, in the order that `join_groups` gave."""

        async def receive_all() -> None:
            for group, specs in self._order:
                await self._engine.receive(self._groups[group], specs, version)

        self._receiving = asyncio.create_task(receive_all())
        await self._receiving

    async def load_handle(self, tp_rank: int, handle: str, version: int) -> None:
        """Wait for the other TP ranks' handles, and load them all in one request. Every caller gets its outcome."""
        if not self._handles:
            self._request: asyncio.Future[asyncio.Task[None]] = asyncio.Future()
        handles, request = self._handles, self._request
        handles[tp_rank] = handle
        if len(handles) == self._tp:
            self._handles = {}
            in_order = [handles[number] for number in range(self._tp)]
            request.set_result(asyncio.create_task(self._engine.load_handles(in_order, version)))
        await asyncio.wait([request], timeout=self._timeout_seconds)
        if not request.done():
            missing = min(set(range(self._tp)) - set(handles))
            raise RunError(
                f"The trainer rank beside a server's TP rank {missing} is stuck: "
                "it sent no weights within cluster.timeout_minutes."
            )
        await request.result()
