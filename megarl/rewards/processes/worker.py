"""The request loop inside a reward process. It runs on the main thread, so reward files may use SIGALRM."""

import asyncio
import inspect
import pickle
import socket
from collections.abc import Awaitable
from typing import Any

from megarl.config.schema import RewardConfig
from megarl.core.errors import MegarlError
from megarl.core.records import Problem, RewardContext, Score
from megarl.rewards.built_in import load_built_in
from megarl.rewards.files import Reward, load_reward_file
from megarl.rewards.processes.messages import AWAITING, STARTED, decode_request, encode, encode_reply, receive
from megarl.rewards.results import as_score, report_exception


def serve(channel: socket.socket) -> None:
    """Load the reward, report any error, and then score responses until the process is killed."""
    requests = channel.makefile("rb")
    config, setting = pickle.loads(receive(requests))
    try:
        worker = _Worker(channel, config, setting)
    except MegarlError as error:
        channel.sendall(encode(error))
        return
    channel.sendall(encode(None))
    while request := receive(requests):
        worker.start(*decode_request(request))
        worker.run_until_next_request()


class _Worker:
    """Calls the reward for each request. It does so outside the event loop, so a plain function may run its own."""

    def __init__(self, channel: socket.socket, config: RewardConfig, setting: str) -> None:
        self._channel, self._correct_at = channel, config.correct_at
        # One loop is created before the file loads and then kept, since clients and locks keep their first loop.
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._tasks: set[asyncio.Task[None]] = set()
        self._has_awaited = False
        self._reward = _load_reward(config, setting)

    def start(self, number: int, problem: Problem, response: str, context: RewardContext) -> None:
        """Score the response, or hand it to the event loop if the reward is asynchronous."""
        self._reply(number, STARTED)
        try:
            result = self._reward(problem, response, context)
            if inspect.isawaitable(result):
                self._schedule(number, result)
                return
            score = as_score(result, self._correct_at)
        except BaseException as error:  # Libraries with timeouts raise subclasses of BaseException.
            score = report_exception(error)
        self._reply(number, score)

    def run_until_next_request(self) -> None:
        """Run the event loop, for async rewards and their background tasks, until the next request arrives."""
        if self._has_awaited:
            # The parent sends one request at a time, so none can lie unseen in the reader's buffer.
            self._loop.add_reader(self._channel, self._loop.stop)
            self._loop.run_forever()
            self._loop.remove_reader(self._channel)

    def _schedule(self, number: int, result: Awaitable[Any]) -> None:
        task = self._loop.create_task(self._finish(number, result))
        self._tasks.add(task)  # The loop keeps only weak references.
        task.add_done_callback(self._tasks.discard)
        self._loop.call_soon(self._reply, number, AWAITING)  # It runs after the task's first step.
        self._has_awaited = True

    async def _finish(self, number: int, result: Awaitable[Any]) -> None:
        try:
            score = as_score(await result, self._correct_at)
        except BaseException as error:
            score = report_exception(error)
        self._reply(number, score)

    def _reply(self, number: int, event: str | Score) -> None:
        self._channel.sendall(encode_reply(number, event))


def _load_reward(config: RewardConfig, setting: str) -> Reward:
    if config.path:
        return load_reward_file(setting, config.path, config.function, config.kwargs)
    return load_built_in(config)
