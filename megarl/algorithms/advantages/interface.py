"""The interface of a per-episode advantage function: what it is given, and the checks on its result."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from megarl.config.schema import AlgorithmConfig
from megarl.core.errors import UserError
from megarl.core.records import Floats, Ints, Metrics, RolloutIndex

# Takes each episode's reward and group number, both [episodes], and the `algorithm` section. If it has a parameter
# named `episodes`, that gets an `EpisodeInfo`. Returns each episode's advantage, [episodes].
Estimator = Callable[..., Floats]
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class EpisodeInfo:
    """What an advantage function can know of a rollout's episodes besides their rewards. Each array is [episodes].

    Attributes:
        lengths: The tokens that the policy sampled, over all turns.
        turns: The number of rows.
        tasks: The name of the data set that the problem came from.
        terms: Each further number that the reward reported, by name. It is NaN where an episode has none.
        metrics: What `log` has been given.
    """

    lengths: Ints
    turns: Ints
    tasks: NDArray[np.str_]
    terms: dict[str, Floats]
    metrics: Metrics = field(default_factory=dict)

    def log(self, name: str, value: float) -> None:
        """Log a number as `advantage/NAME` in this step's metrics."""
        self.metrics[f"advantage/{name}"] = float(value)


def row_advantages(index: RolloutIndex, estimator: Estimator, config: AlgorithmConfig) -> tuple[Floats, Metrics]:
    """Run the estimator on the rollout's episodes, and return each row's advantage, [rows], and what it logged."""
    _, first_row, episode_of, turns = np.unique_all(index.episode)
    groups, options = index.group[first_row], {}
    if "episodes" in list(inspect.signature(estimator).parameters)[3:]:
        lengths = np.bincount(episode_of, index.output_length).astype(np.int64)
        terms = {name: values[first_row] for name, values in index.terms.items()}
        options["episodes"] = EpisodeInfo(lengths, turns, np.array(index.tasks, str)[groups], terms)
    advantages = np.asarray(estimator(index.reward[first_row], groups, config, **options), np.float64)
    largest_reward = np.abs(index.reward).max(initial=0)
    if largest_reward > _LARGEST_FLOAT32 and not (np.abs(advantages) <= _LARGEST_FLOAT32).all():
        raise UserError(
            f"A reward of size {largest_reward:.0e} gives advantages that float32 cannot hold. Scale the rewards down, "
            "or divide by their standard deviation, as algorithm.advantage=group with algorithm.std=sample does."
        )
    if advantages.shape != first_row.shape or not np.isfinite(advantages).all():
        raise UserError(f"algorithm.advantage: {config.advantage} must return one finite number for each reward.")
    return advantages[episode_of], options["episodes"].metrics if options else {}
