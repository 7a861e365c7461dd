"""Services' replies on disk, so that none is paid for twice. Processes and runs can share the folder."""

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
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "v1"
        self._under_way: dict[str, asyncio.Future[Any]] = {}

    async def get(
        self, request: object, fetch: Callable[[], Awaitable[Any]], is_lasting: Callable[[Any], bool] = lambda _: True
    ) -> Any:
        """Only a digest of `request` is stored. Equal requests at one time share one call; a failure is not kept.

        A reply that fails `is_lasting` is not kept either, and is fetched again if an earlier release has kept it.
        """
        name = hashlib.sha256(json.dumps(request).encode()).hexdigest()
        if name not in self._under_way:
            path = self._folder / name[:2] / name
            self._under_way[name] = asyncio.ensure_future(_read_or_fetch(path, fetch, is_lasting))
            self._under_way[name].add_done_callback(lambda _: self._under_way.pop(name))
        return await asyncio.shield(self._under_way[name])


async def _read_or_fetch(path: Path, fetch: Callable[[], Awaitable[Any]], is_lasting: Callable[[Any], bool]) -> Any:
    with contextlib.suppress(OSError, ValueError):  # Not there, or cut short by a crash.
        if is_lasting(kept := json.loads(await asyncio.to_thread(path.read_bytes))):
            return kept
    reply = await fetch()
    if is_lasting(reply):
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
