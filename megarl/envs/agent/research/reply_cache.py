"""Caches the replies of paid services on disk, so that no request is paid for twice.

Each reply is one JSON file, written by an atomic rename, so that nodes and runs can share the folder on NFS or Lustre.
That rules out diskcache, whose SQLite database is not safe on a network file system.
"""

import asyncio
import contextlib
import hashlib
import json
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from megarl.core.errors import ServiceError
from megarl.core.files import explain_write_error


class ReplyCache:
    """A folder of replies, each named by the SHA-256 of its request. Entries never expire."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "v1"
        self._in_flight: dict[str, asyncio.Future[Any]] = {}

    async def get(
        self, request: object, fetch: Callable[[], Awaitable[Any]], is_cacheable: Callable[[Any], bool] = lambda _: True
    ) -> Any:
        """Return the cached reply to `request`, or call `fetch` and cache its result.

        Equal requests that overlap in time share one call. Failures are not cached. Nor are replies that fail
        `is_cacheable`, and one that an earlier release has cached is fetched again.
        """
        name = hashlib.sha256(json.dumps(request).encode()).hexdigest()
        if name not in self._in_flight:
            path = self._folder / name[:2] / name
            self._in_flight[name] = asyncio.ensure_future(_read_or_fetch(path, fetch, is_cacheable))
            self._in_flight[name].add_done_callback(lambda _: self._in_flight.pop(name))
        return await asyncio.shield(self._in_flight[name])


async def _read_or_fetch(path: Path, fetch: Callable[[], Awaitable[Any]], is_cacheable: Callable[[Any], bool]) -> Any:
    with contextlib.suppress(OSError, ValueError):  # The file is missing, or a crash truncated it.
        if is_cacheable(cached := json.loads(await asyncio.to_thread(path.read_bytes))):
            return cached
    reply = await fetch()
    if is_cacheable(reply):
        await asyncio.to_thread(_write, path, reply)
    return reply


def _write(path: Path, reply: Any) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(reply))
        partial.replace(path)
    except OSError as error:
        raise ServiceError(f"tools.cache: {explain_write_error(path, error)}") from error
