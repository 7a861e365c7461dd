"""Typed helpers for starting Ray actors and getting their results.

An actor marks its remote methods with `@ray.method`, and its handle is an `ActorProxy`. mypy then checks the name,
arguments and result of each `handle.name.remote(...)`.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, overload

import ray
from ray.actor import ActorProxy
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError, RaySystemError, RayTaskError

from megarl.core.errors import MegarlError, ProcessDied, RunError

_SHOWN_LINES = 12


def start_actor[**P, T](
    actor_class: Callable[P, T], options: dict[str, Any], *args: P.args, **kwargs: P.kwargs
) -> ActorProxy[T]:
    """Start an actor with Ray's `options`. Unlike Ray's own call, this has the constructor's argument types."""
    actor: ActorProxy[T] = ray.remote(actor_class).options(**options).remote(*args, **kwargs)
    return actor


@overload
def ray_result[T](reference: "ray.ObjectRef[T]") -> T: ...


@overload
def ray_result[T](reference: "list[ray.ObjectRef[T]]") -> list[T]: ...


def ray_result(reference: Any) -> Any:
    """Return `ray.get`'s result, with `plain_errors`."""
    with plain_errors():
        return ray.get(reference)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Unwrap Ray's errors. A MegarlError from an actor is raised as it was, and any other becomes a RunError."""
    try:
        yield
    except RaySystemError:
        raise  # Ray wraps what a signal handler raises in this.
    except RayError as error:
        cause = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, MegarlError):
            raise cause from None
        if isinstance(cause, OutOfMemoryError):
            summary = str(cause).partition("\n")[0]
            raise ProcessDied(f"A machine of the run ran out of host memory. Ray says:\n{summary}") from error
        if isinstance(cause, RayActorError | ObjectLostError):
            advice = "memory running out is the usual cause"
            raise ProcessDied(f"A process of the run died; {advice}. Ray says:\n{cause}") from error
        traceback.print_exc()
        end = "\n".join(str(error).splitlines()[-_SHOWN_LINES:])
        raise RunError(f"The coordinator or a rollout worker failed:\n{end}") from error
