"""A server's followers, which are its processes on the nodes after its first. They take no requests of their own."""

import asyncio
import secrets
from dataclasses import replace

from megarl.core.errors import MegarlError
from megarl.core.system.network import LOOPBACK
from megarl.engines.interface import EngineSettings
from megarl.engines.sglang.server import ServerProcess


async def run_follower(settings: EngineSettings) -> MegarlError:
    """Run the follower of `settings.node_rank` on this node, and return why it ended. Cancelling this kills it."""
    process, is_ready = ServerProcess(settings, secrets.token_hex(24)), False
    try:
        while True:
            process.check()
            if not is_ready:
                process.temp_files.note_shared_memory()
                if is_ready := await _is_listening(settings.ports[0]):  # It answers health checks once it has loaded.
                    process.temp_files.unlink_shared_memory()
            await asyncio.sleep(0.25)
    except MegarlError as error:
        return error
    finally:
        process.kill()


class Followers:
    """Starts, watches and ends the followers of one server, from its first node. A server on one node has none."""

    def __init__(self, settings: EngineSettings) -> None:
        self._running: list[asyncio.Task[MegarlError]] = []
        for node_rank in range(1, len(settings.addresses)):
            assert settings.run_follower
            own_settings = replace(settings, node_rank=node_rank, run_follower=None)
            self._running.append(asyncio.create_task(settings.run_follower(own_settings)))

    def errors(self) -> list[MegarlError]:
        """Return why each follower ended that has done so by itself."""
        return [task.result() for task in self._running if task.done() and not task.cancelled()]

    async def wait_until_one_ends(self) -> None:
        """Return once any follower has ended. Without followers, this never returns."""
        await asyncio.wait(self._running or [asyncio.Future()], return_when=asyncio.FIRST_COMPLETED)

    async def kill(self) -> None:
        """Kill the followers, and return once their nodes' memory is free."""
        for task in self._running:
            if not task.cancelling():  # A second cancellation would interrupt the clean-up.
                task.cancel()
        if self._running:
            await asyncio.wait(self._running)


async def _is_listening(port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(LOOPBACK, port)
    except OSError:
        return False
    writer.close()
    return True
