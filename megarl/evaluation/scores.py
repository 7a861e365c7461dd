"""Scores of a benchmark from k graded responses to each problem."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev


@dataclass(frozen=True)
class Response:
    correct: bool
    answer: int | None  # Equal for equivalent final answers to one problem. None: there is none.
    approved: bool | None = None  # Whether the policy rated it 1, where it was asked.
    rated_rightly: bool | None = None


def pass_at(k: int, responses: Sequence[Response]) -> float:
    """The unbiased estimate of the chance that one of k responses is correct."""
    return 1 - math.comb(sum(not response.correct for response in responses), k) / math.comb(len(responses), k)


def vote(responses: Sequence[Response], weight: Callable[[list[Response]], float]) -> float:
    """Whether the heaviest answer is correct. A tie gives the mean over the tied answers."""
    answers: dict[int, list[Response]] = {}
    for response in responses:
        if response.answer is not None:
            answers.setdefault(response.answer, []).append(response)
    heaviest = max(map(weight, answers.values()), default=0)
    tied = [fmean(r.correct for r in voters) for voters in answers.values() if math.isclose(weight(voters), heaviest)]
    return fmean(tied) if tied else 0.0


def verified_weight(voters: list[Response]) -> float:
    """RISE's: the votes, times the smoothed share of them that the policy approved."""
    return len(voters) * (2 + sum(bool(voter.approved) for voter in voters)) / (len(voters) + 4)


def problem_scores(responses: Sequence[Response]) -> dict[str, float]:
    k = len(responses)
    scores = {f"mean@{k}": fmean(response.correct for response in responses)}
    if k > 1:
        scores |= {f"pass@{n}": pass_at(n, responses) for n in range(2, k + 1) if n == k or n.bit_count() == 1}
        scores[f"majority@{k}"] = vote(responses, len)
    if rated := [response.rated_rightly for response in responses if response.rated_rightly is not None]:
        scores["self-verification"] = fmean(rated)
        if k > 1:
            scores[f"weighted@{k}"] = vote(responses, verified_weight)
    return scores


def benchmark_scores(problems: Sequence[Sequence[Response]]) -> dict[str, dict[str, float | None]]:
    """Each score's mean over problems, with its standard error."""
    columns: dict[str, list[float]] = {}
    for responses in problems:
        for name, value in problem_scores(responses).items():
            columns.setdefault(name, []).append(value)
    return {
        name: {"value": fmean(values), "error": stdev(values) / math.sqrt(len(values)) if values[1:] else None}
        for name, values in columns.items()
    }
