"""Reads a problem's gold answer as a list of accepted answers, and detects ambiguous ones."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

# Search-R1 has `target`, SQuAD has `text`, and TriviaQA has `value` and `aliases`.
ANSWER_KEYS = ("target", "text", "value", "aliases")

_ONE_COMMA = re.compile(r"[-+]?[\d.]+,\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def accepted_answers(ground_truth: Any) -> list[str]:
    """Return as text each answer that counts as right. A list, or a dict such as {"target": [...]}, holds several."""
    if isinstance(ground_truth, dict) and not is_unknown_dict(ground_truth):
        ground_truth = [ground_truth.get(key) for key in ANSWER_KEYS]
        return [answer for part in ground_truth for answer in accepted_answers(part)]
    truths = ground_truth if isinstance(ground_truth, list | np.ndarray) else [ground_truth]
    texts = [_as_text(truth) for truth in truths if truth is not None]
    return [text for text in texts if text.strip()]


def is_unknown_dict(ground_truth: Any) -> bool:
    """Return whether the gold answer is a dict in which no known key holds the accepted answers."""
    return isinstance(ground_truth, dict) and not any(key in ground_truth for key in ANSWER_KEYS)


def is_ambiguous(ground_truth: Any) -> bool:
    """Return whether a gold answer such as `4,5` could be a decimal as well as a list of two numbers."""
    texts = [unicodedata.normalize("NFKC", answer).strip(" $") for answer in accepted_answers(ground_truth)]
    return any(_ONE_COMMA.fullmatch(text) and not _THOUSANDS.fullmatch(text) for text in texts)


def _as_text(truth: Any) -> str:
    if isinstance(truth, float | np.floating):
        return format(Decimal(str(truth)), "f")  # 0.00001, where str() gives 1e-05.
    return str(truth)
