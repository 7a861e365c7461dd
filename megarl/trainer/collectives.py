"""Small agreements between all ranks."""

from collections.abc import Callable
from typing import Any, cast

import torch.distributed as dist

from megarl.errors import MegarlError, RunError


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
    return next(filter(None, gather_all(failure)), None)


def together[T](action: Callable[[], T]) -> T:
    """This rank's result of `action`, unless it failed on any."""
    results = []
    if failure := failure_of(lambda: results.append(action())):
        raise failure
    return results[0]


def on_lead[T](action: Callable[[], T]) -> T:
    """Rank 0's result of `action`, on every rank."""
    results: list[Any] = [together(lambda: action() if is_lead() else None)]
    dist.broadcast_object_list(results)
    return cast(T, results[0])
