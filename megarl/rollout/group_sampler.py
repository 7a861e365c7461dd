"""The samplers that a worker gives to its environments: they count a server's load, and split a group over servers."""

import asyncio
from collections.abc import Sequence
from contextvars import ContextVar
from itertools import cycle

from megarl.core.records import Ints, Row, Sampling
from megarl.envs.environment import Sampler

# The server that has the current episode's KV cache. Each episode is an asyncio task, so it has its own value.
_episode_server: ContextVar[Sampler | None] = ContextVar("episode_server", default=None)


class Load:
    """A server's load: its requests in flight, plus the episodes that its worker has accepted and not yet begun."""

    def __init__(self) -> None:
        self.value = 0
        self._has_fallen = asyncio.Event()

    def add(self, change: int) -> None:
        self.value += change
        if change < 0:
            self._has_fallen.set()

    async def wait_until_below(self, limit: float) -> int:
        """Return the load once it is below `limit`."""
        while self.value >= limit:
            self._has_fallen.clear()
            await self._has_fallen.wait()
        return self.value


class CountedSampler:
    """Wraps an engine, and counts each request in `load` while it is in flight."""

    def __init__(self, engine: Sampler, load: Load) -> None:
        self._engine, self._load = engine, load

    async def prefill(self, prompt_ids: Ints) -> None:
        await self._engine.prefill(prompt_ids)  # The episodes that wait for it are counted already.

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        self._load.add(1)
        try:
            return await self._engine.generate(prompt_ids, sampling, seed)
        finally:
            self._load.add(-1)


class GroupSampler:
    """Samples the episodes of one prompt. They take the servers in turn, and each stays with the one it began on."""

    def __init__(self, servers: Sequence[Sampler], episodes: int, load: Load) -> None:
        """The prompt's `episodes` count in `load` until they begin, or until `close`."""
        self._servers, self._turns = servers, cycle(servers)
        self._waiting_episodes, self._load = episodes, load
        load.add(episodes)

    async def prefill(self, prompt_ids: Ints) -> None:
        if server := self._own_server():
            await server.prefill(prompt_ids)
        else:
            await asyncio.gather(*(server.prefill(prompt_ids) for server in self._servers))

    async def generate(self, prompt_ids: Ints, sampling: Sampling, seed: int | None) -> Row:
        return await (_episode_server.get() or self._begin_episode()).generate(prompt_ids, sampling, seed)

    def close(self) -> None:
        """Stop counting the episodes that never sampled."""
        self._load.add(-self._waiting_episodes)
        self._waiting_episodes = 0

    def _own_server(self) -> Sampler | None:
        """Return the only server that the caller can sample on, or None if that is still open."""
        return self._servers[0] if len(self._servers) == 1 else _episode_server.get()

    def _begin_episode(self) -> Sampler:
        if self._waiting_episodes:
            self._waiting_episodes -= 1
            self._load.add(-1)
        server = next(self._turns)
        _episode_server.set(server)
        return server
