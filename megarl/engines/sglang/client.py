"""The HTTP client of one SGLang server."""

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
from megarl.engines.sglang.followers import Followers
from megarl.engines.sglang.server import ServerProcess

# With these, this process has run out of sockets. The server is not at fault, and they clear as other requests end.
_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)
_FOLLOWER_ENDED = "lost its processes on another node"


class ServerClient:
    """Starts a server with a random API key, sends it requests, and notices when it dies or hangs."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings, self.key, self.url = settings, secrets.token_hex(24), f"http://{LOOPBACK}:{settings.ports[0]}"
        self.process = ServerProcess(settings, self.key)
        self._followers, self._killing = Followers(settings), asyncio.Lock()
        self.lost: asyncio.Future[RunError] = asyncio.get_running_loop().create_future()  # Its result is the cause.
        self._watches: list[asyncio.Task[None]] = []
        # The session ignores proxy variables, since a proxy cannot reach a server on loopback.
        self._http = aiohttp.ClientSession(
            self.url,
            headers={"Authorization": f"Bearer {self.key}"},
            timeout=aiohttp.ClientTimeout(),  # A response can take an hour.
            # Connections are not reused: the server closes idle ones, and a request could race with that.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
        )

    async def wait_until_ready(self) -> None:
        """Poll until the server is healthy, and then start watching it. Raise if it exits or starts too slowly."""
        deadline = time.monotonic() + self._settings.start_seconds
        while not await self._answers("health", seconds=10):
            self.process.check()
            if self._followers.errors():
                raise await self.mark_lost(_FOLLOWER_ENDED)
            self.process.temp_files.note_shared_memory()
            if time.monotonic() > deadline:
                raise self.process.error("was not ready within rollout.start_minutes")
            await asyncio.sleep(0.25)
        self.process.temp_files.unlink_shared_memory()  # All its processes have mapped them by now.
        self._watches = [asyncio.create_task(self._watch_for_a_hang()), asyncio.create_task(self._watch_followers())]

    async def post(self, route: str, **body: Any) -> Any:
        """Call a route and return its JSON reply. Raise ServerLost if the server fails, and RunError if it refuses."""
        if self.lost.done():
            raise self.lost.result()
        try:
            response, content = await self._post_with_retry(route, body)
        except aiohttp.ClientError as error:
            raise await self.mark_lost(f"did not answer /{route}") from error
        if response.status >= 500:
            raise await self.mark_lost(f"failed in /{route} with {response.status}")
        if not response.ok:
            raise self.process.error(f"refused /{route} ({response.status}: {content[:300].decode(errors='replace')})")
        return json.loads(content) if "json" in response.content_type else None

    async def mark_lost(self, what: str) -> RunError:
        """Kill the server, which ends every request to it, and return the error. `what` says what the server did."""
        await asyncio.wait([self.lost], timeout=1)  # Let a dying server write its reason.
        async with self._killing:
            if not self.lost.done():
                self.process.kill()
                causes = [self.process.error(what, ServerLost), *self._followers.errors()]
                await self._followers.kill()  # On shared GPUs, the trainer takes a lost server's memory at once.
                if not self.lost.done():
                    self.lost.set_result(ServerLost("\n".join(map(str, causes))))
        return self.lost.result()

    async def stop(self) -> None:
        for watch in self._watches:
            watch.cancel()
        if not self.lost.done():
            self.lost.set_result(ServerLost("An SGLang server was stopped."))
        self.process.stop()
        await self._followers.kill()
        await self._http.close()

    async def _post_with_retry(self, route: str, body: dict[str, Any]) -> tuple[aiohttp.ClientResponse, bytes]:
        """Send a request, and retry for as long as this process is out of sockets."""
        deadline = time.monotonic() + self._settings.hang_seconds
        while True:
            try:
                async with self._http.post(f"/{route}", json=body) as response:
                    return response, await response.read()
            except aiohttp.ClientConnectorError as error:  # Nothing was sent, so it can be sent again.
                if error.errno not in _OUT_OF_SOCKETS:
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
        await self.mark_lost("died, or did not answer within rollout.hang_minutes")

    async def _watch_followers(self) -> None:
        """Count a follower's end as the server's. Its first node might wait in a collective for a long time."""
        await self._followers.wait_until_one_ends()
        await self.mark_lost(_FOLLOWER_ENDED)

    async def _answers(self, route: str, seconds: float) -> bool | None:
        """Return whether a GET succeeds within `seconds`, or None if this process has no socket to ask with."""
        try:
            async with asyncio.timeout(seconds), self._http.get(f"/{route}") as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError) as error:
            return None if isinstance(error, OSError) and error.errno in _OUT_OF_SOCKETS else False
