"""Turns recoverable errors into failed episodes, which are counted and left out of training."""

import math
import sys
import traceback
from collections.abc import Awaitable
from dataclasses import replace

from megarl.core.errors import ServiceError, ToolError
from megarl.core.printable import printable
from megarl.core.records import Episode, Group, Score, Task
from megarl.core.redaction import redact_secrets
from megarl.rewards.results import failed_score

# A ToolError is normally shown to the model. One that escapes from the environment fails the episode instead.
_EPISODE_ERRORS = (ServiceError, ToolError)


async def episode_or_failure(play: Awaitable[Episode]) -> Episode:
    """Return the episode, or a failed one if a service that it needs is down."""
    result = await _result_or_failed_score(play)
    return Episode([], result) if isinstance(result, Score) else result


async def groups_or_failure(run: Awaitable[list[Group]], task: Task) -> list[Group]:
    """Return the task's groups, or one group of failed episodes if a service that the whole task needs is down.

    An episode whose reward is NaN or infinite fails too, since it would make its whole group's advantages NaN.
    """
    result = await _result_or_failed_score(run)
    if isinstance(result, Score):
        return [Group([Episode([], result)] * task.samples, task.problem)]
    return [replace(group, episodes=[*map(_fail_unless_finite, group.episodes)]) for group in result]


def _fail_unless_finite(episode: Episode) -> Episode:
    reward = episode.score.reward
    if reward is None or math.isfinite(reward):
        return episode
    cause = f"rollout.environment returned the reward {reward}. Return a finite number, or None to skip the episode"
    return replace(episode, score=failed_score(cause))


async def _result_or_failed_score[T](work: Awaitable[T]) -> T | Score:
    try:
        return await work
    except* _EPISODE_ERRORS as errors:  # An asyncio.TaskGroup raises its tasks' errors as a group.
        cause: BaseException = errors
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
    # Standard error is the worker's log file.
    print(printable(redact_secrets("".join(traceback.format_exception(cause)))), file=sys.stderr)
    return failed_score(str(cause) or type(cause).__name__)
