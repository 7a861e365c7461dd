"""Group-relative advantages."""

from collections.abc import Callable

import numpy as np

from megarl.config.schema import AlgorithmConfig, Deviation
from megarl.errors import UserError
from megarl.records import Floats, Ints, RolloutIndex

# From each episode's reward and group to its advantage.
Estimator = Callable[[Floats, Ints, AlgorithmConfig], Floats]


def group_advantages(rewards: Floats, groups: Ints, std: Deviation, epsilon: float) -> Floats:
    """Each reward less its group's mean, over the group's deviation. Members need not be adjacent."""
    _, first, member_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    # Measured from one member, a constant group is exactly zero: the mean of three 0.1s is not 0.1.
    shifted = np.asarray(rewards, np.float64) - rewards[first][member_of]
    centred = shifted - (np.bincount(member_of, shifted) / sizes)[member_of]
    if std == "none":
        return centred
    divisors = np.maximum(sizes - 1, 1) if std == "sample" else sizes
    deviations = np.sqrt(np.bincount(member_of, centred**2) / divisors)
    return centred / (deviations[member_of] + epsilon)


def row_advantages(index: RolloutIndex, estimator: Estimator, config: AlgorithmConfig) -> Floats:
    """The estimator sees episodes, and every row of an episode gets its advantage."""
    _, first_row, episode_of = np.unique(index.episode, return_index=True, return_inverse=True)
    advantages = np.asarray(estimator(index.reward[first_row], index.group[first_row], config), np.float64)
    if advantages.shape != first_row.shape or not np.isfinite(advantages).all():
        raise UserError(f"algorithm.advantage: {config.advantage} must return one finite number for each reward.")
    return advantages[episode_of]
