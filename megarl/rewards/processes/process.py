"""Starts and stops one reward subprocess. It shares no queue or lock with others, so killing it is always safe."""

import asyncio
import contextlib
import socket
import subprocess
import sys

from megarl.config.schema import RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Score
from megarl.rewards.processes.messages import encode, receive_reply, receive_value

_LOAD_SECONDS = 600
_EXIT_SECONDS = 15
# multiprocessing's `spawn` is not used. It would import the user's main script again, and become the start method of
# the reward's own children, which could then not find the reward file's functions.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from megarl.rewards.processes.main import main; main(int(sys.argv[1]))"
)


class RewardProcessDied(Exception):
    """A reward process exited unexpectedly."""

    def __init__(self, status: int | None) -> None:
        how = f"of signal {status - 128}" if status and status > 128 else f"with status {status}"
        super().__init__(f"the reward process died {how}")


class RewardProcess:
    """The parent's handle on a reward subprocess, which can be started again after it has exited or been killed."""

    def __init__(self, config: RewardConfig, setting: str) -> None:
        self._config, self._setting = config, setting
        self._supervisor: subprocess.Popen[bytes] | None = None

    async def ensure_started(self) -> None:
        """Start the process and load the reward, unless it is running already.

        Raise UserError if the reward cannot be loaded, and RewardProcessDied if the process exits while loading it.
        """
        if self._supervisor:
            return
        parent_end, child_end = socket.socketpair()
        with child_end:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=parent_end)
            # The supervisor kills all its descendants when its stdin closes, which happens also if the parent dies.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-P", "-c", _PROGRAM, str(child_end.fileno()), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                pass_fds=[child_end.fileno()],
                start_new_session=True,
            )
        self.send(encode((self._config, self._setting)))
        try:
            error = await asyncio.wait_for(receive_value(self._reader), _LOAD_SECONDS)
        except TimeoutError:
            error = UserError(f"{self._setting}: {self._config.path} does not load within {_LOAD_SECONDS} s.")
        except (EOFError, ConnectionError):
            raise RewardProcessDied(await self.stop()) from None
        if error:
            await self.stop()
            raise error

    def send(self, message: bytes) -> None:
        """Send an encoded message without waiting."""
        self._writer.write(message)

    async def receive(self) -> tuple[int, str | Score]:
        """Return the next reply. Raise EOFError or ConnectionError once the process has ended."""
        return await receive_reply(self._reader)

    async def stop(self) -> int | None:
        """Kill the process and all that it started. Return its exit status, or None if it was not running."""
        if not (supervisor := self._supervisor):
            return None
        assert supervisor.stdin
        supervisor.stdin.close()
        self._writer.transport.abort()
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(supervisor.wait, _EXIT_SECONDS)
        self._supervisor = None
        return supervisor.returncode
