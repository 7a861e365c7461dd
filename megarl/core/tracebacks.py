"""Turning unexpected exceptions into short messages, which can be sent between processes whatever was raised."""

import asyncio
import sysconfig
import traceback
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megarl.core.errors import MegarlError, RunError

_SHOWN_FRAMES = 6
_LIBRARIES = (
    f"{Path(__file__).parents[1]}/",
    sysconfig.get_path("stdlib"),
    sysconfig.get_path("purelib"),
    "<",
    "python/",
)


@contextmanager
def errors_attributed_to(culprit: str) -> Iterator[None]:
    """Turn an unexpected exception into a RunError that names `culprit`. The full traceback goes to the log."""
    try:
        yield
    except MegarlError:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise RunError(f"{culprit} failed:\n{short_traceback(error)}") from error


def contain_exits() -> None:
    """Make `sys.exit` in any later task of the running loop an ordinary error of that task.

    Otherwise asyncio stops the event loop, and a Ray actor stays alive without ever answering.
    """

    async def guarded(work: Coroutine[Any, Any, Any]) -> Any:
        try:
            return await work
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError("it tried to end the process").with_traceback(error.__traceback__) from error

    def create_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(guarded(work), loop=loop, **options)
        task.add_done_callback(lambda _: work.close())  # A task that is cancelled at once never starts it.
        return task

    asyncio.get_running_loop().set_task_factory(create_task)


def short_traceback(error: BaseException) -> str:
    """Return the exception with the frames of the user's own files or, if there are none, its last frames."""
    frames = traceback.extract_tb(error.__traceback__)
    # The frames before megarl's first are those of whatever started it.
    first = next((n for n, frame in enumerate(frames) if frame.filename.startswith(_LIBRARIES[0])), 0)
    own = [frame for frame in frames[first:] if not frame.filename.startswith(_LIBRARIES)]
    lines = [*traceback.format_list((own or frames)[-_SHOWN_FRAMES:]), *traceback.format_exception_only(error)]
    if error.__cause__:
        lines += ["Caused by ", *traceback.format_exception_only(error.__cause__)]
    return "".join(lines).rstrip()
