"""Small agreements between all ranks. They go over gloo, so a rank that waits here leaves its GPU alone."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch.distributed as dist

from megarl.core.errors import MegarlError, RunError
from megarl.core.tracebacks import errors_attributed_to

_HEARTBEAT_SECONDS = 1


def is_lead() -> bool:
    return dist.get_rank() == 0


def gather_all[T](value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def failure_of(action: Callable[[], object]) -> MegarlError | None:
    """Run `action` on every rank. If it fails for a known cause on any, all get that error."""
    failure = None
    try:
        action()
    except MegarlError as error:
        failure = error
    except OSError as error:
        failure = RunError(str(error))
    if failure := next(filter(None, gather_all(failure)), None):
        failure.is_on_all_ranks = True
    return failure


def run_on_all_ranks[T](action: Callable[[], T]) -> T:
    """This rank's result of `action`, unless it failed on any."""
    results = []
    if failure := failure_of(lambda: results.append(action())):
        raise failure
    return results[0]


def call_plugin[T](setting: str, call: Callable[[], T]) -> T:
    """Like `together`, for users' code, which may raise anything on any rank. `call` must run no collective."""
    return run_on_all_ranks(errors_attributed_to(setting)(call))


def run_on_rank_zero[T](action: Callable[[], T]) -> T:
    """Rank 0's result of `action`, on every rank."""
    return cast(T, _from_lead(run_on_all_ranks(lambda: action() if is_lead() else None)))


def wait_for_rank_zero[T](action: Callable[[], T]) -> T:
    """Like `on_lead`, for an action that may outlast the collectives' time limit, such as a download.

    Rank 0 sends heartbeats meanwhile, so a rank that freezes is still noticed.
    """
    if not is_lead():
        while not _from_lead(False):
            pass
        return run_on_rank_zero(action)

    is_done = threading.Event()

    def send_heartbeats() -> None:
        while not _from_lead(is_done.wait(_HEARTBEAT_SECONDS)):
            pass

    def act() -> T:
        with ThreadPoolExecutor(1) as pool:
            heartbeats = pool.submit(send_heartbeats)
            try:
                return action()
            finally:
                is_done.set()
                heartbeats.result()

    return run_on_rank_zero(act)


def _from_lead[T](value: T) -> T:
    values: list[Any] = [value]
    dist.broadcast_object_list(values)
    return cast(T, values[0])
