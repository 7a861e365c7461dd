"""The built-in maths rewards, on math-verify.

Its own time limits are off: they are alarms, which fail outside a main thread. The pool kills a slow worker.
"""

import logging
import math
import re
from typing import Any

import math_verify

from megarl.boxed import last_boxed
from megarl.errors import RunError

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time limits are off.

_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{3,}")


def math_reward(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """1 if the last box, or a response that is nothing but an answer, equals the truth; otherwise 0."""
    boxed = last_boxed(solution_str)
    answer = solution_str.strip() if boxed is None else boxed
    truths = _truths(ground_truth)
    if boxed is None and (_PROSE.search(answer) or "\n" in answer or "\\boxed" in answer):
        return float(answer in truths)  # math-verify would pick some number out of the prose.
    return float(any(equivalent(answer, truth) for truth in truths))


def math_lenient_reward(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """As `math_reward`, but without a box the answer is the one math-verify finds, often the last number."""
    if last_boxed(solution_str) is not None:
        return math_reward(solution_str, ground_truth)
    found = math_verify.parse(solution_str, parsing_timeout=None)
    return float(any(_verify(_parse(truth), found) for truth in _truths(ground_truth)))


def rise_reward(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """1 for a right boxed answer, -0.5 for a wrong one and -1 for none. It scores ratings too."""
    answer = last_boxed(solution_str)
    if answer is None:
        return -1.0
    return (
        1.0 if any(equivalent(answer, truth) or _is_close(answer, truth) for truth in _truths(ground_truth)) else -0.5
    )


def _is_close(answer: str, truth: str) -> bool:
    """Within one part in 10,000, unless the truth is a whole number or a half, as every rating is."""
    try:
        ours, theirs = (float(_parse(text)[0]) for text in (answer, truth))
    except (IndexError, TypeError, ValueError, OverflowError):
        return False
    return not (2 * theirs).is_integer() and math.isclose(ours, theirs, rel_tol=1e-4)


def equivalent(answer: str, truth: str) -> bool:
    if not answer.strip():
        return False
    return answer.strip() == truth.strip() or _verify(_parse(truth), _parse(answer))


def self_test() -> None:
    """With the wrong antlr4 runtime LaTeX fails to parse, and right answers would silently score 0."""
    if not equivalent("\\frac{\\sqrt{8}}{4}", "\\frac{1}{\\sqrt{2}}"):
        raise RunError("math-verify cannot parse LaTeX here. Install math-verify[antlr4_11_0].")


def _truths(ground_truth: Any) -> list[str]:
    """A list holds answers that are each acceptable."""
    texts = [str(item) for item in (ground_truth if isinstance(ground_truth, list) else [ground_truth])]
    return [last_boxed(text) or text.strip() for text in texts]


def _parse(answer: str) -> list[Any]:
    latex = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    boxed = f"\\boxed{{{answer.strip().strip('$')}}}"
    return list(math_verify.parse(boxed, latex, extraction_mode="first_match", parsing_timeout=None))


def _verify(truth: list[Any], answer: list[Any]) -> bool:
    return bool(math_verify.verify(truth, answer, timeout_seconds=None))
