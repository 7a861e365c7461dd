"""Group-relative advantages."""

import numpy as np

from megarl.config.schema import Deviation
from megarl.records import Floats, Ints, RolloutIndex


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


def row_advantages(index: RolloutIndex, std: Deviation, epsilon: float) -> Floats:
    """Statistics count episodes, and every row of an episode gets its advantage."""
    _, first_row, episode_of = np.unique(index.episode, return_index=True, return_inverse=True)
    return group_advantages(index.reward[first_row], index.group[first_row], std, epsilon)[episode_of]
