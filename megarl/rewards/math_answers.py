"""The built-in maths rewards.

Nothing here has a time limit: math-verify's are alarms, which fail outside a main thread. The pool kills a slow worker.
"""

import dataclasses
import logging
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

import math_verify

from megarl.core.errors import RunError
from megarl.core.records import ReasoningMarkers
from megarl.data.boxed import last_boxed
from megarl.rewards.final_answers import answer_part, bare_answer, marked_answer
from megarl.rewards.gold import accepted_answers
from megarl.rewards.math.equivalence import Comparison, is_parsed
from megarl.rewards.math.notation import has_letter_e, keep_letter_e
from megarl.rewards.math.structure import read_answer

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time limits are off.
logger = logging.getLogger(__name__)

Result = dict[str, float]  # The reward as "score", and a 1 for each of built_in.FLAGS that applies.

_EXACT = Comparison()
_RISE = Comparison(tolerance=Fraction(1, 10_000), ignores_case=True)
_E_NOTATION = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b")
_KEEPING_UNITS = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
_SEARCH = (
    math_verify.LatexExtractionConfig(normalization_config=_KEEPING_UNITS),
    math_verify.ExprExtractionConfig(),
)


def grade(answer: str | None, truths: list[str], comparison: Comparison = _EXACT) -> Result:
    """Score a final answer 1 if it equals one of the truths and otherwise 0, and flag whatever was not understood."""
    golds = [read_answer(last_boxed(truth) or truth) for truth in truths]
    result = {"score": 0.0}
    if not golds or not all(map(is_parsed, golds)):
        result["unparsed_gold"] = 1.0
    if answer is None or not answer.strip():
        return result | {"no_answer": 1.0}
    try:
        given = read_answer(keep_letter_e(answer) if any(has_letter_e(gold.latex) for gold in golds) else answer)
        result["score"] = float(any(comparison.same(gold, given) for gold in golds))
        if not result["score"] and not is_parsed(given):
            result["unparsed_answer"] = 1.0
    except Exception as error:  # SymPy raises many kinds. Failing the episode would spare nonsense its 0.
        logger.warning("Could not compare %.200r with %.200r: %.200r", answer, truths, error)
        result["comparison_error"] = 1.0
    return result


def grade_unmarked(text: str, truths: list[str], is_lenient: bool) -> Result:
    """Score a text that marks no final answer. It may be nothing but an answer, and a lenient reward searches it."""
    is_truth = text.strip() in (truth.strip() for truth in truths)
    result = grade(text if is_truth else bare_answer(text), truths)
    return grade(_search(text), truths) if is_lenient and not result["score"] else result


def grade_rise(response: str, truths: list[str]) -> Result:
    """Score 1 for a right last box, -0.5 for a wrong one and -1 for none, anywhere in the response."""
    answer = last_boxed(response)
    result = grade(answer, truths, _RISE)
    return result | {"score": -1.0 if answer is None else result["score"] or -0.5}


def math_reward(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """Score a boxed answer as `math` does, with the arguments of a reward file's function."""
    return _boxed_reward(solution_str, ground_truth, is_lenient=False)


def math_lenient_reward(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """Score as `math_lenient` does, with the arguments of a reward file's function."""
    return _boxed_reward(solution_str, ground_truth, is_lenient=True)


def rise_reward(solution_str: str, ground_truth: Any, **_: Any) -> float:
    """Score as `rise` does, with the arguments of a reward file's function."""
    return grade_rise(solution_str, accepted_answers(ground_truth))["score"]


def self_test() -> None:
    """With the wrong antlr4 runtime LaTeX fails to parse, and right answers would score 0."""
    if not grade("\\frac{\\sqrt{8}}{4}", ["\\frac{1}{\\sqrt{2}}"])["score"]:
        raise RunError("math-verify cannot parse LaTeX here. Install math-verify[antlr4_11_0].")


def _boxed_reward(response: str, ground_truth: Any, is_lenient: bool) -> float:
    text, truths = answer_part(response, ReasoningMarkers()) or "", accepted_answers(ground_truth)
    answer = marked_answer(text, "boxed", accepts_box=True)
    return (grade_unmarked(text, truths, is_lenient) if answer is None else grade(answer, truths))["score"]


def _search(text: str) -> str | None:
    """Return the answer that math-verify finds in running text, which is often its last number."""
    text = _E_NOTATION.sub(lambda number: format(Decimal(number[0]), "f"), text)  # It would find the 8 of 3e8.
    text = text.replace("\\%", "%")
    match math_verify.parse(text, _SEARCH, parsing_timeout=None):
        case [value, str(found)]:
            return f"{found}%" if math_verify.grader.get_pct_val(value) is not None and "%" not in found else found
        case [str(found)]:
            return found
    return None
