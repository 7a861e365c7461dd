"""Scores responses in processes that can be killed, so that no response can hang or crash a run."""

import asyncio
import contextlib
import itertools

from megarl.config.schema import RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Problem, RewardContext, Score
from megarl.rewards.built_in import wrong_answer_reward
from megarl.rewards.processes.dispatch import Attempt, Dispatcher, Request
from megarl.rewards.processes.messages import encode_request
from megarl.rewards.processes.process import RewardProcess, RewardProcessDied
from megarl.rewards.results import failed_score


class RewardPool:
    """A Scorer with `reward.workers` subprocesses. `setting` is the config key of the reward file, for errors."""

    def __init__(self, config: RewardConfig, setting: str) -> None:
        self._config, self._setting = config, setting
        self._numbers = itertools.count()
        self._requests: asyncio.Queue[Request] = asyncio.Queue()
        self._pending: set[asyncio.Future[Score]] = set()
        self._tasks: list[asyncio.Task[None]] = []

    async def check(self) -> None:
        """Start the processes, and raise the error from loading the reward if there is one."""
        self._start()
        error = await asyncio.shield(self._loaded)
        if isinstance(error, RewardProcessDied):
            raise UserError(f"{self._setting}: loading {self._config.path} ends the process.") from error
        if error:
            raise error

    async def score(self, problem: Problem, response: str, context: RewardContext | None = None) -> Score:
        self._start()
        number = next(self._numbers)
        message = encode_request(number, problem, response, context or RewardContext())
        request = Request(number, message, asyncio.Future())
        self._requests.put_nowait(request)
        self._pending.add(request.result)
        try:
            return await request.result
        finally:
            self._pending.discard(request.result)

    def is_busy(self) -> bool:
        return bool(self._pending)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for result in self._pending:
            result.cancel()

    def _start(self) -> None:
        if not self._tasks:
            self._loaded: asyncio.Future[Exception | None] = asyncio.Future()  # The first process's load error, if any.
            self._tasks = [asyncio.create_task(self._serve()) for _ in range(self._config.workers)]

    async def _serve(self) -> None:
        """Keep one process running, and feed it requests from the shared queue."""
        process = RewardProcess(self._config, self._setting)
        try:
            while True:
                # Start it before taking a request, so that none waits for a restart while another process is idle.
                error = await _try_to_start(process)
                if not self._loaded.done():
                    self._loaded.set_result(error)
                failed = [] if error else await Dispatcher(process, self._config).score_queue(self._requests)
                status = await process.stop()
                for attempt in failed:
                    if attempt.caused_failure:
                        attempt.request.resolve(self._failure_score(attempt, status))
                    else:  # Another response may have blocked the process, held a lock or crashed it.
                        await self._score_alone(process, attempt.request)
                if not failed:  # It cannot load, or died while idle. An immediate restart could loop forever.
                    await self._score_alone(process, await self._requests.get())
        finally:
            await process.stop()

    async def _score_alone(self, process: RewardProcess, request: Request) -> None:
        """Score a request with no other in the process, so that a failure can only be its own."""
        if request.result.done():
            return
        if error := await _try_to_start(process):
            request.resolve(failed_score(str(error)))
        elif attempt := await Dispatcher(process, self._config).score_one(request):
            request.resolve(self._failure_score(attempt, await process.stop()))

    def _failure_score(self, attempt: Attempt, exit_status: int | None) -> Score:
        if not attempt.timed_out:
            return failed_score(str(RewardProcessDied(exit_status)))
        wrong = wrong_answer_reward(self._config)
        return Score(wrong if self._config.timeout_reward is None else self._config.timeout_reward, status="timeout")


async def _try_to_start(process: RewardProcess) -> Exception | None:
    """Start the process unless it is running, and return the error if that fails."""
    try:
        with contextlib.suppress(RewardProcessDied):  # It may have been killed from outside, so it gets a second try.
            await process.ensure_started()
        await process.ensure_started()
    except Exception as error:  # From the reward file, or a lack of memory or of file descriptors.
        return error
    return None
