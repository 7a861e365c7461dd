"""One SGLang server, spoken to over HTTP with its key, and watched for a hang."""

import asyncio
import errno
import json
import os
import secrets
import time
from typing import Any

import aiohttp

from megarl.core.errors import RunError, ServerLost
from megarl.core.system.network import LOOPBACK
from megarl.engines.interface import EngineSettings
from megarl.engines.sglang.server import ServerProcess

# This process cannot open a connection, which says nothing about the server. It passes as other requests end.
_OUR_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)


class Server:
    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self.key, self.url = settings, secrets.token_hex(24), f"http://{LOOPBACK}:{settings.ports[0]}"
        self.process = ServerProcess(settings, self.key)
        self.lost: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()
        self._watch: asyncio.Task[None] | None = None
        # It reads no proxy variable: a proxy is for the outside, and would answer for our own servers with 503.
        self._http = aiohttp.ClientSession(
            self.url,
            headers={"Authorization": f"Bearer {self.key}"},
            timeout=aiohttp.ClientTimeout(),  # A response can take an hour.
            # No reuse: the server closes idle connections, and a request could meet one as it does.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        )

    async def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._settings.start_seconds
        while not await self._answers("health", seconds=10):
            self.process.check()
            self.process.leftovers.note_shared_memory()
            if time.monotonic() > deadline:
                raise self.process.error("was not ready within rollout.start_minutes")
            await asyncio.sleep(0.25)
        self.process.leftovers.unlink_shared_memory()  # All its processes have them open, and may never end in order.
        self._watch = asyncio.create_task(self._watch_for_a_hang())

    async def post(self, route: str, **body: Any) -> Any:
        if self.lost.done():
            raise self.lost.result()
        try:
            response, content = await self._post_when_possible(route, body)
        except aiohttp.ClientError as error:
            raise await self.lose(f"did not answer /{route}") from error
        if response.status >= 500:
            raise await self.lose(f"failed in /{route} with {response.status}")
        if not response.ok:
            raise self.process.error(f"refused /{route} ({response.status}: {content[:300].decode(errors='replace')})")
        return json.loads(content) if "json" in response.content_type else None

    async def lose(self, what: str) -> RunError:
        """Make sure that it is gone, which ends every request to it."""
        await asyncio.wait([self.lost], timeout=1)  # Let a dying server write its reason.
        if not self.lost.done():
            self.process.kill()
            self.lost.set_result(self.process.error(what, ServerLost))
        return self.lost.result()

    async def stop(self) -> None:
        if self._watch:
            self._watch.cancel()
        if not self.lost.done():
            self.lost.set_result(ServerLost("An SGLang server was stopped."))
        self.process.stop()
        await self._http.close()

    async def _post_when_possible(self, route: str, body: dict[str, Any]) -> tuple[aiohttp.ClientResponse, bytes]:
        deadline = time.monotonic() + self._settings.hang_seconds
        while True:
            try:
                async with self._http.post(f"/{route}", json=body) as response:
                    return response, await response.read()
            except aiohttp.ClientConnectorError as error:  # Nothing was sent, so it can be sent again.
                if error.errno not in _OUR_SHORTAGES:
                    raise
                if time.monotonic() > deadline:
                    raise RunError(
                        f"No connection to an SGLang server could be opened within rollout.hang_minutes: "
                        f"{os.strerror(error.errno)}. Raise `ulimit -Hn`, or lower rollout.concurrency."
                    ) from error
            await asyncio.sleep(0.25)

    async def _watch_for_a_hang(self) -> None:
        seconds = self._settings.hang_seconds
        while await self._answers("server_info", seconds) is not False:  # Unlike /health, it asks the scheduler.
            await asyncio.sleep(min(seconds / 4, 15))
        await self.lose("died, or did not answer within rollout.hang_minutes")

    async def _answers(self, route: str, seconds: float) -> bool | None:
        """Return None if the server could not be asked."""
        try:
            async with asyncio.timeout(seconds), self._http.get(f"/{route}") as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError) as error:
            return None if isinstance(error, OSError) and error.errno in _OUR_SHORTAGES else False
