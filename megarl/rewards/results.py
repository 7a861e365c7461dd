"""Converts what a reward function returns, or raises, into a Score."""

import math
import sys
import traceback
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from megarl.core.records import Score
from megarl.core.redaction import redact_secrets

Grade = dict[str, float]  # What a built-in reward returns: the reward under "score", and flags to log.

_ERROR_CHARACTERS = 300
_VERDICT_WORDS = ("true", "false", "yes", "no", "correct", "incorrect", "right", "wrong")


@dataclass
class RawResult:
    """What a reward function returned, split into its parts but not yet validated."""

    reward: Any
    logged: dict[str, Any]
    is_correct: bool | None = None  # None: reward.correct_at decides.


def as_score(returned: Any, correct_at: float) -> Score:
    """Convert a reward function's return value, and raise an exception if it holds no finite reward."""
    result = _as_raw_result(returned)
    if result.reward is None:
        raise ValueError("the reward is None")
    reward = float(result.reward)
    if not math.isfinite(reward):
        raise ValueError(f"the reward is {reward}")
    extras = {str(name): float(value) for name, value in result.logged.items() if isinstance(value, Real | np.bool_)}
    return Score(reward, reward >= correct_at if result.is_correct is None else result.is_correct, extras=extras)


def failed_score(cause: str) -> Score:
    """Return the score of an episode that could not be scored."""
    return Score(None, status="error", error=redact_secrets(cause)[:_ERROR_CHARACTERS])


def report_exception(error: BaseException) -> Score:
    """Print the traceback, and return the score of the episode that it fails."""
    print(redact_secrets("".join(traceback.format_exception(error))), file=sys.stderr)
    return failed_score(f"{type(error).__name__}: {error}")


def _as_raw_result(returned: Any) -> RawResult:
    if isinstance(returned, RawResult):
        return returned
    if isinstance(returned, tuple) and returned:  # Some of verl's scorers return the reward, and then details.
        returned = returned[0]
    if not isinstance(returned, dict):
        return RawResult(returned, {})
    if "score" not in returned:
        raise ValueError(f"the reward's dict has no `score`, only {list(returned)}")
    logged = {name: value for name, value in returned.items() if name not in ("score", "correct")}
    return RawResult(returned["score"], logged, _is_correct(returned))


def _is_correct(returned: dict[str, Any]) -> bool | None:
    """Return whether the dict marks the response as correct, or None if it does not say."""
    if "correct" in returned:
        correct = returned["correct"]
        if isinstance(correct, str) and correct.strip().lower() in _VERDICT_WORDS:  # bool("False") is True.
            raise TypeError(f"`correct` must be True or False, not the text {correct!r}")
        return bool(correct)
    # `acc` is also used for the share of tests that passed. Text, a list or a percentage there decides nothing.
    acc = returned.get("acc")
    return float(acc) == 1 if isinstance(acc, Real | np.bool_) and float(acc) <= 1 else None
