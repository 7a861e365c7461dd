"""A benchmark's scores, such as pass@k and majority voting, from k graded responses to each problem."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from megarl.envs.verification import accuracy_by_rating


@dataclass(frozen=True)
class Response:
    """One graded response to a problem."""

    correct: bool
    answer: int | None  # An id that equivalent final answers to a problem share. None if it gave no answer.
    approved: bool | None = None  # Whether the policy's critique rated it 1. None without a critique.
    is_critique_correct: bool | None = None  # Whether that critique gave the correct rating.
    due_rating: str = ""  # That correct rating.


def pass_at(k: int, responses: Sequence[Response]) -> float:
    """Return the unbiased estimate of the probability that at least one of k responses is correct."""
    return 1 - math.comb(sum(not response.correct for response in responses), k) / math.comb(len(responses), k)


def vote(responses: Sequence[Response], weight: Callable[[list[Response]], float]) -> float:
    """Return 1 if the answer whose responses have the most `weight` is correct, else 0. Tied answers are averaged."""
    answers: dict[int, list[Response]] = {}
    for response in responses:
        if response.answer is not None:
            answers.setdefault(response.answer, []).append(response)
    heaviest = max(map(weight, answers.values()), default=0)
    tied = [fmean(r.correct for r in voters) for voters in answers.values() if math.isclose(weight(voters), heaviest)]
    return fmean(tied) if tied else 0.0


def verified_weight(voters: list[Response]) -> float:
    """Return RISE's weight of an answer: its votes times the smoothed fraction of them that the policy approved."""
    return len(voters) * (2 + sum(bool(voter.approved) for voter in voters)) / (len(voters) + 4)


def problem_scores(responses: Sequence[Response]) -> dict[str, float]:
    """Return one problem's scores by name. pass@n is given for the powers of two below k, and for k."""
    k = len(responses)
    scores = {f"mean@{k}": fmean(response.correct for response in responses)}
    if k > 1:
        scores |= {f"pass@{n}": pass_at(n, responses) for n in range(2, k + 1) if n == k or n.bit_count() == 1}
        scores[f"majority@{k}"] = vote(responses, len)
    if rated := [response.is_critique_correct for response in responses if response.is_critique_correct is not None]:
        scores["self-verification"] = fmean(rated)
        if k > 1:
            scores[f"weighted@{k}"] = vote(responses, verified_weight)
    return scores


def benchmark_scores(problems: Sequence[Sequence[Response]]) -> dict[str, dict[str, float | None]]:
    """Return each score's mean over the problems as `value`, and its standard error as `error`."""
    columns: dict[str, list[float]] = {}
    for responses in problems:
        for name, value in problem_scores(responses).items():
            columns.setdefault(name, []).append(value)
    if "self-verification" in columns:
        columns["balanced-verification"] = _balanced_verification(problems)
    return {
        name: {"value": fmean(values), "error": stdev(values) / math.sqrt(len(values)) if values[1:] else None}
        for name, values in columns.items()
    }


def _balanced_verification(problems: Sequence[Sequence[Response]]) -> list[float]:
    """Return a value for each problem. Their mean is the ratings' balanced accuracy, and their spread its error.

    One problem seldom has every rating, so its value is the whole score plus its own first-order effect on it.
    """
    verdicts = [
        [(r.due_rating, r.is_critique_correct) for r in responses if r.is_critique_correct is not None]
        for responses in problems
    ]
    pooled = [verdict for own in verdicts for verdict in own]
    accuracy, counts = accuracy_by_rating(pooled), Counter(due for due, _ in pooled)
    balanced, scale = fmean(accuracy.values()), len(problems) / len(accuracy)
    return [balanced + scale * sum((hit - accuracy[due]) / counts[due] for due, hit in own) for own in verdicts]
