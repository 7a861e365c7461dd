"""Grades a mathematical answer against the gold answers. Importing this module imports SymPy.

Nothing here has a timeout, because math-verify's use SIGALRM, which works only on a main thread. Instead, the reward
pool kills a process that takes too long.
"""

import dataclasses
import logging
import re
from decimal import Decimal
from fractions import Fraction

import math_verify

from megarl.core.errors import RunError
from megarl.data.boxed import last_boxed
from megarl.rewards.final_answers import bare_answer
from megarl.rewards.math.equivalence import Comparison, is_parsed
from megarl.rewards.math.notation import has_letter_e, keep_letter_e
from megarl.rewards.math.structure import read_answer
from megarl.rewards.results import Grade

logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its timeouts are off.
logger = logging.getLogger(__name__)

_EXACT = Comparison()
TOLERANT = Comparison(tolerance=Fraction(1, 10_000), ignores_case=True)  # The rules of `reward.name=rise`.
_E_NOTATION = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b")
_KEEPING_UNITS = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
_SEARCH = (
    math_verify.LatexExtractionConfig(normalization_config=_KEEPING_UNITS),
    math_verify.ExprExtractionConfig(),
)


def grade(answer: str | None, gold_answers: list[str], comparison: Comparison = _EXACT) -> Grade:
    """Score a final answer 1 if it equals a gold answer and otherwise 0, and flag whatever could not be parsed."""
    golds = [read_answer(last_boxed(gold) or gold) for gold in gold_answers]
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
    except Exception as error:  # SymPy raises many types. Nonsense should score 0, not drop out of its group.
        logger.warning("Could not compare %.200r with %.200r: %.200r", answer, gold_answers, error)
        result["comparison_error"] = 1.0
    return result


def grade_unmarked(text: str, gold_answers: list[str], is_lenient: bool) -> Grade:
    """Score a text that marks no final answer. It counts if it is only an answer or, if lenient, contains one."""
    is_gold = text.strip() in (gold.strip() for gold in gold_answers)
    result = grade(text if is_gold else bare_answer(text), gold_answers)
    return grade(_search(text), gold_answers) if is_lenient and not result["score"] else result


def self_test() -> None:
    """Raise RunError if LaTeX cannot be parsed, as with the wrong antlr4 runtime. Right answers would score 0."""
    if not grade("\\frac{\\sqrt{8}}{4}", ["\\frac{1}{\\sqrt{2}}"])["score"]:
        raise RunError("math-verify cannot parse LaTeX here. Install math-verify[antlr4_11_0].")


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
