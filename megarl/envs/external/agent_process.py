"""The program that runs a user's agent: it loads the agent once, and forks a supervised process for each episode.

An agent that blocks, crashes or starts other processes then affects no other episode. Standard input is a socket, over
which the worker sends a new socket for each episode. When the worker closes that, the episode's processes are killed.
"""

import asyncio
import inspect
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from megarl.core.errors import ServiceError, UserError
from megarl.core.plugins import load_plugin
from megarl.core.records import Problem, Score
from megarl.core.redaction import redact_secrets
from megarl.core.system.network import LOOPBACK
from megarl.core.system.processes import fork_under_supervisor
from megarl.rewards.results import as_score, failed_score

_MAX_OUTPUT_BYTES = 16 << 20
_LOGGED_ERROR_BYTES = 4000


@dataclass(frozen=True)
class Crash:
    """An agent ended without a response or a reward."""

    cause: str


type Result = str | Score | Crash
type Agent = Callable[[Problem, str, str], Result]  # It takes the problem, the base URL and the API key.


def main() -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    function, command, correct_at, sys.path[:] = _receive(control)
    for name in ("no_proxy", "NO_PROXY"):  # A cluster's proxy could not reach the endpoint.
        os.environ[name] = ",".join(filter(None, [os.environ.get(name, os.environ.get(name.swapcase())), LOOPBACK]))
    try:
        agent = partial(_run_command, command) if command else partial(_run_function, _load(function), correct_at)
    except UserError as error:
        control.sendall(pickle.dumps(error))
        return
    control.sendall(pickle.dumps(None))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the supervisors.
    while received := socket.recv_fds(control, 1, 1)[1]:
        if not os.fork():
            try:
                control.close()
                _play(agent, socket.socket(fileno=received[0]))
            finally:
                os._exit(0)
        os.close(received[0])


def _load(reference: str) -> Callable[..., Any]:
    function: Callable[..., Any] = load_plugin("agent.function", reference)
    try:
        inspect.signature(function).bind("problem", "base_url", "api_key")
    except TypeError as error:
        raise UserError(f"agent.function: {reference} must take (problem, base_url, api_key): {error}.") from None
    return function


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as file:
        return pickle.load(file)


def _play(agent: Agent, connection: socket.socket) -> None:
    arguments = _receive(connection)
    connection.set_inheritable(False)
    os.setsid()  # A signal to the agent's process group must reach no other episode.
    os.dup2(connection.fileno(), 0)
    fork_under_supervisor()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Every fork would draw the same numbers. Python's own generator sees to that itself.
    try:
        result = agent(*arguments)
    except BaseException as error:
        print(redact_secrets(traceback.format_exc()), file=sys.stderr)
        result = _failure(error)
    sys.stdout.flush()
    connection.sendall(pickle.dumps(result))


def _failure(error: BaseException) -> Result:
    if isinstance(error, BaseExceptionGroup):  # An asyncio.TaskGroup raises its tasks' errors as a group.
        return _failure((error.subgroup(ServiceError) or error).exceptions[0])
    if isinstance(error, ServiceError):
        return failed_score(str(error))
    return Crash(f"the agent raised {type(error).__name__}: {error}")


def _run_function(
    function: Callable[..., Any], correct_at: float, problem: Problem, base_url: str, api_key: str
) -> Result:
    returned = function(problem, base_url, api_key)
    if inspect.isawaitable(returned):
        # `asyncio.run` would wait for any task or thread that the agent has left running.
        returned = asyncio.new_event_loop().run_until_complete(returned)
    # A subclass is copied, since the worker could not import it.
    if isinstance(returned, str):
        return str(returned)
    if isinstance(returned, Score):
        return Score(returned.reward, returned.correct, returned.status, returned.error, dict(returned.extras))
    try:
        return as_score(returned, correct_at)
    except (TypeError, ValueError):
        return Crash(f"agent.function must return the response's text or a finite reward, not {returned!r}")


def _run_command(command: list[str], problem: Problem, base_url: str, api_key: str) -> Result:
    environment = os.environ | {"OPENAI_BASE_URL": base_url, "OPENAI_API_BASE": base_url, "OPENAI_API_KEY": api_key}
    # Files, since a process that the agent leaves behind would hold a pipe open.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        line = json.dumps({"prompt": problem.prompt, "extra_info": problem.extra_info or {}}, default=str)
        given.write(f"{line}\n".encode())
        given.seek(0)
        process = subprocess.Popen(command, stdin=given, stdout=output, stderr=errors, env=environment)
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            if max(_size(output), _size(errors)) > _MAX_OUTPUT_BYTES:
                return Crash(f"the agent printed more than {_MAX_OUTPUT_BYTES >> 20} MiB")
        if complaint := _last_text(errors, _LOGGED_ERROR_BYTES):
            print(redact_secrets(complaint), file=sys.stderr)
        if process.returncode:
            return Crash(f"the agent ended with status {process.returncode}: {complaint.rpartition('\n')[2]}")
        return _last_text(output, _MAX_OUTPUT_BYTES)


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _last_text(file: IO[bytes], limit: int) -> str:
    file.seek(max(_size(file) - limit, 0))
    return file.read(limit).decode(errors="replace").rstrip()
