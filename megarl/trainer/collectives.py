"""Collectives on Python values, and helpers that turn one rank's error into an error on every rank.

They use gloo, so a rank that waits in one runs no kernel on its GPU. Every rank must make the same calls.
"""

import copy
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import torch
import torch.distributed as dist

from megarl.core.errors import MegarlError, RunError
from megarl.core.tracebacks import errors_attributed_to

_HEARTBEAT_SECONDS = 1


def is_rank_zero() -> bool:
    """Return whether this is rank 0. This is not a collective."""
    return dist.get_rank() == 0


def gather_all[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order. Each rank unpickles them all, so keep this out of a step."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def all_reduce(values: Sequence[float], operation: Any = dist.ReduceOp.SUM) -> list[float]:
    """Reduce each of the numbers over all ranks, in float64."""
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return tensor.tolist()


def first_of[T](value: T | None) -> T | None:
    """Return the first rank's `value` that is not None. If there is none, this costs an all-reduce of one number."""
    no_rank = dist.get_world_size()
    (source,) = all_reduce([no_rank if value is None else dist.get_rank()], dist.ReduceOp.MIN)
    return None if source == no_rank else _broadcast(value, int(source))


def union_of[T](items: Collection[T]) -> list[T]:
    """Return the items that any rank has, in order of first appearance. Only ranks that add some send theirs."""
    union: list[T] = []
    while more := first_of([item for item in items if item not in union] or None):
        union += more
    return union


def failure_of[**P](action: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> MegarlError | None:
    """Run `action` on every rank, and return the first rank's `MegarlError` or `OSError` on all, or else None."""
    failure = None
    try:
        action(*args, **kwargs)
    except MegarlError as error:
        failure = copy.copy(error)  # The copy has no traceback, whose frames may hold tensors.
    except OSError as error:
        failure = RunError(str(error))
    if failure := first_of(failure):
        failure.is_on_all_ranks = True
    return failure


def run_on_all_ranks[**P, T](action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run `action` on every rank and return this rank's result. If it fails on any rank, raise on all."""
    results = []
    if failure := failure_of(lambda: results.append(action(*args, **kwargs))):
        raise failure
    return results[0]


def call_plugin[T](setting: str, call: Callable[[], T]) -> T:
    """Run a user's code like `run_on_all_ranks`, and attribute any exception to the config key `setting`.

    `call` must run no collective, since it may raise on one rank alone.
    """
    return run_on_all_ranks(errors_attributed_to(setting)(call))


def run_on_rank_zero[T](action: Callable[[], T]) -> T:
    """Run `action` on rank 0, and return its result or raise its error on every rank."""
    return cast(T, _broadcast(run_on_all_ranks(lambda: action() if is_rank_zero() else None)))


def wait_for_rank_zero[T](action: Callable[[], T]) -> T:
    """Run `action` like `run_on_rank_zero`, even if it outlasts the collectives' timeout, as a download may.

    Rank 0 broadcasts heartbeats meanwhile, so a rank that freezes is still noticed.
    """
    if not is_rank_zero():
        while not _broadcast(False):
            pass
        return run_on_rank_zero(action)

    is_done = threading.Event()

    def send_heartbeats() -> None:
        while not _broadcast(is_done.wait(_HEARTBEAT_SECONDS)):
            pass

    def run_with_heartbeats() -> T:
        with ThreadPoolExecutor(1) as pool:
            heartbeats = pool.submit(send_heartbeats)
            try:
                return action()
            finally:
                is_done.set()
                heartbeats.result()

    return run_on_rank_zero(run_with_heartbeats)


def _broadcast[T](value: T, source: int = 0) -> T:
    values: list[Any] = [value]
    dist.broadcast_object_list(values, source)
    return cast(T, values[0])
