"""The errors that fail an episode and let the run go on."""

import sys
import traceback
from collections.abc import Awaitable

from megarl.core.errors import ServiceError, ToolError
from megarl.core.printable import printable
from megarl.core.records import Episode, Group, Score, Task
from megarl.core.redaction import redact_secrets
from megarl.rewards.results import failed_score

# A ToolError that gets this far has no model to be told to.
_EPISODE_ERRORS = (ServiceError, ToolError)


async def episode_or_failure(play: Awaitable[Episode]) -> Episode:
    """Return the episode, or a failed one if a service that it needs is down."""
    result = await _result_or_failed_score(play)
    return Episode([], result) if isinstance(result, Score) else result


async def groups_or_failure(run: Awaitable[list[Group]], task: Task) -> list[Group]:
    """Return the task's groups, or one group of failed episodes if a service that the whole task needs is down."""
    result = await _result_or_failed_score(run)
    return [Group([Episode([], result)] * task.samples, task.problem)] if isinstance(result, Score) else result


async def _result_or_failed_score[T](work: Awaitable[T]) -> T | Score:
    try:
        return await work
    except* _EPISODE_ERRORS as errors:  # An asyncio.TaskGroup raises its tasks' errors as a group.
        cause: BaseException = errors
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
    print(printable(redact_secrets("".join(traceback.format_exception(cause)))), file=sys.stderr)  # To the log.
    return failed_score(str(cause) or type(cause).__name__)
