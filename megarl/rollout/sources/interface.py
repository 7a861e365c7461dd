"""The interface between the training loop and a source of rows."""

from dataclasses import dataclass
from typing import Protocol, Self

from megarl.config.schema import Config
from megarl.core.records import Metrics, Notice, Rollout
from megarl.engines.pool import EnginePool
from megarl.models.architecture import Architecture
from megarl.planning.job import Job
from megarl.rollout.sources.ranks import Ranks


@dataclass(frozen=True)
class SourceInfo:
    """What a source has found out when it is opened."""

    steps: int  # The run's last step.
    notices: list[Notice]


@dataclass(frozen=True)
class Evaluation:
    """The result of one pass over the held-out problems."""

    metrics: Metrics
    failure: str  # The most common reason why its episodes failed, or "" if none did.
    has_scores: bool  # False if every episode failed.
    rows: Rollout | None = None  # Supervised data, whose loss the trainer adds to the metrics.


class RolloutSource(Protocol):
    """Gives the loop its rows. Every trainer rank has one, and all ranks make the same calls."""

    @property
    def engines(self) -> EnginePool | None:
        """The engines that sample the rows, and so need the policy's weights. None if the source needs no engines."""

    def open(self) -> SourceInfo:
        """Read and check the data. This raises UserError for data that cannot be used, before any model loads."""

    def next(self, step: int) -> Rollout:
        """Return the rows to train on in `step`, which counts from 1."""

    def evaluate(self, step: int) -> Evaluation:
        """Evaluate the policy as it is after `step`."""


class OfflineSource(RolloutSource, Protocol):
    """A source that needs no engines. Its module names the class `SOURCE`, and must not import Ray."""

    @classmethod
    def check_settings(cls, config: Config) -> None:
        """Raise UserError for settings that the source cannot use. The launcher calls this before opening the model."""

    @classmethod
    def has_routes(cls, config: Config) -> bool:
        """Return whether the rows have the sampler's routes. Only `train.routing_replay=auto` asks this."""

    @classmethod
    def check_rows(cls, config: Config, model: Architecture) -> None:
        """Raise UserError if the first rows do not suit the model. The launcher calls this before any rank starts."""

    @classmethod
    def for_rank(cls, job: Job, ranks: Ranks) -> Self:
        """Return the source of one trainer rank."""
