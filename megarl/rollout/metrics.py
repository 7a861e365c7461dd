"""Computes the metrics of a rollout or an evaluation from its episodes' scores and lengths."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, mean, pstdev
from typing import Any

from megarl.core.records import Metrics, Row, Score
from megarl.envs.verification import accuracy_by_rating
from megarl.rewards.built_in import FLAGS


@dataclass(frozen=True)
class Outcome:
    """What the metrics need to know about one episode."""

    score: Score
    lengths: list[int]  # The output tokens of each row.
    truncated: int  # The number of rows that reached the length limit.
    source: str = ""
    kind: str = ""  # Its group's kind, which is empty for a primary group.
    answer: str = ""  # Set only in a follow-up group, whose metrics compare its gold answers.
    counts: dict[str, int] = field(default_factory=dict)
    task: str = ""

    @classmethod
    def of(cls, score: Score, rows: Sequence[Row], **labels: Any) -> "Outcome":
        return cls(score, [len(row.output_ids) for row in rows], sum(row.truncated for row in rows), **labels)


def training_metrics(outcomes: Sequence[Outcome]) -> Metrics:
    """Return a training step's metrics. Follow-up groups have their own, and otherwise count only in the failures."""
    primary = [outcome for outcome in outcomes if not outcome.kind]
    scored, rewards = [outcome for outcome in primary if outcome.score.reward is not None], _rewards(primary)
    return {
        "reward/mean": _mean(rewards),
        "reward/std": pstdev(rewards) if rewards else float("nan"),
        "reward/accuracy": _mean([outcome.score.correct for outcome in scored]),
        "reward/failed": sum(outcome.score.reward is None for outcome in outcomes) / max(len(outcomes), 1),
        **_failures("reward", outcomes),
        **_episode_counts("agent", primary),
        **_extras(primary),
        **_lengths("rollout", primary),
        **_follow_ups("", outcomes),
        **_by_task("", primary),
    }


def evaluation_metrics(outcomes: Sequence[Outcome]) -> Metrics:
    """Return an evaluation's metrics. If there are several sources, each also gets its own accuracy and reward."""
    primary = [outcome for outcome in outcomes if not outcome.kind]
    sources = dict.fromkeys(outcome.source for outcome in primary)
    metrics = (
        _scores("eval", primary)
        | _lengths("eval", primary)
        | _failures("eval", outcomes)
        | _follow_ups("eval/", outcomes)
    )
    metrics |= _episode_counts("eval/agent", primary) | _by_task("/eval", primary)
    for source in sources if len(sources) > 1 else ():
        metrics |= _scores(f"eval/source/{source}", [outcome for outcome in primary if outcome.source == source])
    return metrics


def most_common_failure(outcomes: Sequence[Outcome]) -> str:
    """Return the most common reason why episodes failed, or an empty string if none did."""
    failed = (outcome.score for outcome in outcomes if outcome.score.error or outcome.score.reward is None)
    causes = Counter(score.error or "the environment gave no reward and no cause" for score in failed)
    return max(causes, key=causes.__getitem__, default="")


def _scores(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    accuracy = _mean([outcome.score.correct for outcome in outcomes if outcome.score.reward is not None])
    return {f"{prefix}/accuracy": accuracy, f"{prefix}/reward": _mean(_rewards(outcomes))}


def _by_task(suffix: str, outcomes: Sequence[Outcome]) -> Metrics:
    metrics: Metrics = {}
    for task in sorted({outcome.task for outcome in outcomes} - {""}):
        own, prefix = [outcome for outcome in outcomes if outcome.task == task], f"task/{task}{suffix}"
        metrics |= _scores(prefix, own) | _lengths(prefix, own)
        metrics[f"{prefix}/failed"] = _mean([outcome.score.reward is None for outcome in own])
    return metrics


def _extras(outcomes: Sequence[Outcome]) -> Metrics:
    """Return the mean of each of the reward's extras, over the episodes that have it, including failed ones."""
    scores = [outcome.score for outcome in outcomes]
    metrics: Metrics = {}
    for name in sorted({name for score in scores for name in score.extras}):
        if name in FLAGS:  # A built-in reward sets these only where they apply.
            values = [score.extras.get(name, 0.0) for score in scores if score.reward is not None]
        else:
            values = [score.extras[name] for score in scores if name in score.extras]
        metrics[f"reward/{name}" if name.startswith("term/") else f"reward/extra/{name}"] = _mean(values)
    return metrics


def _episode_counts(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    """Return the mean of each of the episodes' counts, such as turns and tool calls."""
    names = dict.fromkeys(name for outcome in outcomes for name in outcome.counts)
    means = {name: _mean([outcome.counts.get(name, 0) for outcome in outcomes]) for name in names}
    if "turns" in means:
        means["max_turns"] = max(outcome.counts.get("turns", 0) for outcome in outcomes)
    if means.get("calls"):
        means["valid_call_rate"] = means.get("valid_calls", 0) / means["calls"]
    return {f"{prefix}/{name}": value for name, value in means.items()}


def _follow_ups(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    """Return the metrics of each kind of follow-up group, such as critiques."""
    metrics: Metrics = {}
    for kind in dict.fromkeys(outcome.kind for outcome in outcomes if outcome.kind):
        members = [outcome for outcome in outcomes if outcome.kind == kind]
        most_common = max(Counter(outcome.answer for outcome in members).values())
        metrics |= _scores(f"{prefix}{kind}", members) | {f"{prefix}{kind}/commonest": most_common / len(members)}
        if graded := [(each.answer, each.score.correct) for each in members if each.score.reward is not None]:
            metrics[f"{prefix}{kind}/balanced_accuracy"] = fmean(accuracy_by_rating(graded).values())
    return metrics


def _rewards(outcomes: Sequence[Outcome]) -> list[float]:
    return [outcome.score.reward for outcome in outcomes if outcome.score.reward is not None]


def _mean(values: Sequence[float]) -> float:
    try:
        return fmean(values)
    except OverflowError:  # The sum is too large for a float. Exact fractions are slow, but hold it.
        return mean(values)
    except ValueError:  # No values, or both infinities. It is logged as null.
        return float("nan")


def _failures(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    statuses = [outcome.score.status for outcome in outcomes]
    return {f"{prefix}/errors": statuses.count("error"), f"{prefix}/timeouts": statuses.count("timeout")}


def _lengths(prefix: str, outcomes: Sequence[Outcome]) -> Metrics:
    lengths = [length for outcome in outcomes for length in outcome.lengths]
    truncated = sum(outcome.truncated for outcome in outcomes)
    return {f"{prefix}/length": _mean(lengths), f"{prefix}/truncated": truncated / max(len(lengths), 1)}
