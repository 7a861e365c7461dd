"""The worker's side of `agent_process.py`."""

import asyncio
import pickle
import socket
import subprocess
import sys

from megarl.config.schema import Config
from megarl.core.errors import RunError, UserError
from megarl.core.records import Problem
from megarl.envs.endpoint.server import Access
from megarl.envs.external.agent_process import Crash, Result
from megarl.envs.external.spec import expanded

_PROGRAM = "from megarl.envs.external.agent_process import main; main()"


class AgentRunner:
    """Runs the agent of `agent.function` or `agent.command`, once for each episode. Call `start` first."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None
        self._sending = asyncio.Lock()

    async def start(self) -> None:
        """Load the agent, or raise UserError."""
        agent = self._config.agent
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM], stdin=theirs.fileno(), start_new_session=True
            )
        settings = agent.function, expanded(agent.command or []), self._config.reward.correct_at, sys.path
        self._control.sendall(pickle.dumps(settings))
        try:
            with self._control.makefile("rb") as file:
                error = await asyncio.to_thread(pickle.load, file)
        except (EOFError, ConnectionError):
            error = UserError("agent.function ended its process while it was imported. The worker's log may say why.")
        if error:
            raise error

    async def run(self, problem: Problem, access: Access) -> Result:
        """Return what the agent gives for a problem, once all its processes have ended. Cancelling this kills them."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                await self._hand_over(theirs)
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            try:
                writer.write(pickle.dumps((problem, access.base_url, access.api_key)))
                result: Result = pickle.loads(await reader.read())
            except (EOFError, pickle.UnpicklingError, ConnectionError):
                result = Crash("the agent's process was killed, or ended without a result")
            finally:
                writer.transport.abort()
                await asyncio.sleep(0)  # The transport lets go of the socket in the loop's next turn.
        return result

    def close(self) -> None:
        if self._process:
            self._control.close()
            self._process.kill()
            self._process.wait()

    async def _hand_over(self, connection: socket.socket) -> None:
        """Have a process forked for this socket. A thread sends it, since the control socket may be full."""
        try:
            async with self._sending:
                await asyncio.to_thread(socket.send_fds, self._control, [b"+"], [connection.fileno()])
        except OSError as error:
            raise RunError(f"The process that starts the agents has ended: {error}.") from error
