"""A curriculum that prefers the problems whose groups are most likely to hold both right and wrong answers."""

from megarl import Candidates


def most_uncertain(candidates: Candidates, count: int) -> list[int]:
    rate = (candidates.correct + 1) / (candidates.episodes + 2)  # A problem that has not been seen gets one half.
    weights = rate * (1 - rate)
    chosen = candidates.rng.choice(len(weights), count, replace=count > len(weights), p=weights / weights.sum())
    return [int(number) for number in chosen]
