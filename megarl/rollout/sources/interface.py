"""Where the loop gets its rows: from the coordinator, or from saved rollouts."""

from dataclasses import dataclass
from typing import Protocol

from megarl.core.records import Metrics, Notice, Rollout


@dataclass(frozen=True)
class SourceInfo:
    steps: int
    notices: list[Notice]


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics
    failure: str  # The commonest cause for which its episodes failed, if any did.
    has_scores: bool  # False if they all failed.


class RolloutSource(Protocol):
    """Every rank has one and makes the same calls."""

    def open(self) -> SourceInfo:
        """Raises for data that cannot be used, before any model loads."""

    def next(self, step: int) -> Rollout: ...

    def evaluate(self, step: int) -> Evaluation: ...
