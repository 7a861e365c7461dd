"""Scores an answer to a reasoning-gym problem with its task's own scorer."""

import ast
import math
import pickle
import re
import traceback
import warnings
from fractions import Fraction
from functools import cache
from typing import Any

from megarl.core.records import Problem
from megarl.data.reading.gym import installed_version
from megarl.rewards.results import Grade

# These scorers run the answer as Python: the first with `eval`, and the second with SymPy's parser, which calls `eval`.
# A test compares both lists with the source of the pinned release.
EVALUATES_LITERALS = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
EVALUATES_FORMULAS = (
    "countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration",
)  # fmt: skip
_FUNCTIONS = r"a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|[Aa]bs|pi"
# Numbers, operators, one-letter names and known functions. It has no quotes or attributes, with which code could run.
_FORMULA = re.compile(rf"(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|[-+*/^()\s]|(?:{_FUNCTIONS}|[A-Za-z])\b)*+", re.ASCII)


def load() -> None:
    """Import reasoning-gym, which takes seconds that no response's time limit should include."""
    installed_version()
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        import reasoning_gym  # noqa: F401


def grade(problem: Problem, answer: str | None) -> Grade:
    """Return the task's score, which may be partial credit. An answer that could run code is not passed to it."""
    if problem.gym_entry is None:
        raise ValueError("the problem is not from a reasoning-gym: source. For a mix of sources, use reward.name=math.")
    if not answer:
        return {"score": 0.0, "no_answer": 1.0}
    name, settings, entry = pickle.loads(problem.gym_entry)
    if answer != entry["answer"] and _could_run_code(name, answer):
        return {"score": 0.0, "unparsed_answer": 1.0}
    dataset = _dataset(name, pickle.dumps(settings))
    try:
        score = float(dataset.score_answer(answer, entry))
        return {"score": 0.0 if score >= 1 and _is_wrongly_accepted(name, answer, entry) else score}
    except Exception:  # Some scorers raise on a malformed answer. Failing the episode would spare it its low reward.
        traceback.print_exc()
        return {"score": 0.0, "comparison_error": 1.0}


@cache
def _dataset(name: str, pickled_settings: bytes) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(name, **pickle.loads(pickled_settings))


def _is_wrongly_accepted(task: str, answer: str, entry: dict[str, Any]) -> bool:
    """Return whether full marks are undeserved. These scorers give them to one fixed answer on every problem."""
    match task:
        case "game_of_life_halting":  # It compares the truth of two texts.
            return answer.casefold() != entry["answer"].casefold()
        case "complex_arithmetic" | "number_sorting":  # No distance from NaN is too large.
            return "nan" in answer.replace(" ", "").casefold()
        case "coin_flip":  # It accepts any start of the probability's digits, such as 0.
            given, gold = (Fraction(text.replace(",", "")) for text in (answer, entry["answer"]))
            return not math.isclose(given, gold, rel_tol=0.01, abs_tol=1e-4)
        case "puzzle24":  # It accepts any four numbers, and rounds their result down.
            from sympy import parse_expr

            numbers = sorted(map(int, re.findall(r"\d+", answer)))
            return numbers != sorted(entry["metadata"]["numbers"]) or parse_expr(answer) != 24
    return False


def _could_run_code(task: str, answer: str) -> bool:
    if task in EVALUATES_FORMULAS:
        return not _FORMULA.fullmatch(answer)
    if task not in EVALUATES_LITERALS:
        return False
    try:
        ast.literal_eval(answer.strip())
    except SyntaxError:  # Text that is not Python, such as the rows of a matrix, fails in `eval` before anything runs.
        return False
    except (ValueError, TypeError, MemoryError, RecursionError):
        return True
    return False
