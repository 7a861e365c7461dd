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


def together[T](action: Callable[[], T]) -> T:
    """This rank's result of `action`. If it fails for a known cause on one rank, it raises on all."""
    failure = None
    try:
        result = action()
    except MegarlError as error:
        failure = error
    except OSError as error:
        failure = RunError(str(error))
    for other in filter(None, gather_all(failure)):
        raise other
    return result


def on_lead[T](action: Callable[[], T]) -> T:
    """Rank 0's result of `action`, on every rank."""
    results: list[Any] = [together(lambda: action() if is_lead() else None)]
    dist.broadcast_object_list(results)
    return cast(T, results[0])
