"""The metrics of a rollout or an evaluation, from its scores and lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

from megarl.records import Metrics, Row, Score


@dataclass(frozen=True)
class Outcome:
    """One episode, without its tokens."""

    score: Score
    lengths: list[int]
    truncated: int

    @classmethod
    def of(cls, score: Score, rows: Sequence[Row]) -> "Outcome":
        return cls(score, [len(row.output_ids) for row in rows], sum(row.truncated for row in rows))


def training_metrics(outcomes: Sequence[Outcome]) -> Metrics:
    scored = [outcome for outcome in outcomes if outcome.score.reward is not None]
    rewards = _rewards(outcomes)
    return {
        "reward/mean": _mean(rewards),
        "reward/std": pstdev(rewards) if rewards else float("nan"),
        "reward/accuracy": _mean([outcome.score.correct for outcome in scored]),
        **_failures("reward", outcomes),
        "rollout/rows": sum(len(outcome.lengths) for outcome in scored),
        **_lengths("rollout", outcomes),
    }


def evaluation_metrics(outcomes: Sequence[Outcome]) -> Metrics:
    return {
        "eval/accuracy": _mean([outcome.score.correct for outcome in outcomes]),
        "eval/reward": _mean(_rewards(outcomes)),
        **_lengths("eval", outcomes),
        **_failures("eval", outcomes),
    }


def _rewards(outcomes: Sequence[Outcome]) -> list[float]:
    return [outcome.score.reward for outcome in outcomes if outcome.score.reward is not None]


def _mean(values: Sequence[float]) -> float:
    return fmean(values) if values else float("nan")


def _failures(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    statuses = [outcome.score.status for outcome in outcomes]
    return {f"{prefix}/errors": statuses.count("error"), f"{prefix}/timeouts": statuses.count("timeout")}


def _lengths(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    lengths = [length for outcome in outcomes for length in outcome.lengths]
    truncated = sum(outcome.truncated for outcome in outcomes)
    return {f"{prefix}/length": _mean(lengths), f"{prefix}/truncated": truncated / max(len(lengths), 1)}
