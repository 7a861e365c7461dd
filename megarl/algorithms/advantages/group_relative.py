"""Per-episode advantages: GRPO's group-relative ones, and RLOO's."""

import numpy as np

from megarl.config.schema import AlgorithmConfig, StdKind
from megarl.core.records import Floats, Ints


def estimate(rewards: Floats, groups: Ints, config: AlgorithmConfig) -> Floats:
    """Return the advantages for `algorithm.advantage=group`. All arrays are [episodes]."""
    return group_advantages(rewards, groups, config.std, config.std_epsilon)


def leave_one_out(rewards: Floats, groups: Ints, config: AlgorithmConfig) -> Floats:
    """Return each reward minus the mean of the others in its group, as RLOO (arXiv:2402.14740) does."""
    _, member_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    scale: Floats = (sizes / np.maximum(sizes - 1, 1))[member_of]
    return group_advantages(rewards, groups, "none", 0) * scale


def zeros(rewards: Floats, groups: Ints, config: AlgorithmConfig) -> Floats:
    """Return the advantages of a method that does not learn from rewards."""
    return np.zeros(len(rewards))


def group_advantages(rewards: Floats, groups: Ints, std: StdKind, epsilon: float) -> Floats:
    """Return each reward minus its group's mean, divided by the group's standard deviation plus `epsilon`.

    All arrays are [episodes]. A group's members need not be adjacent.
    """
    _, first, member_of, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    # Each group is scaled to about 1, so that no square overflows or underflows. A power of two scales exactly.
    largest = np.zeros(len(sizes))
    np.maximum.at(largest, member_of, np.abs(rewards))
    exponents = np.frexp(largest)[1][member_of]
    scaled = np.ldexp(np.asarray(rewards, np.float64), -exponents)
    # Subtracting one member first makes a constant group exactly zero: in floats, the mean of three 0.1s is not 0.1.
    shifted = scaled - scaled[first][member_of]
    centered = shifted - (np.bincount(member_of, shifted) / sizes)[member_of]
    with np.errstate(over="ignore"):  # An infinite advantage is refused later, and an infinite epsilon gives 0.
        if std == "none":
            return np.ldexp(centered, exponents)
        scaled_epsilon = np.ldexp(epsilon, -exponents)
    divisors = np.maximum(sizes - 1, 1) if std == "sample" else sizes
    stds = np.sqrt(np.bincount(member_of, centered**2) / divisors)[member_of]
    # With huge rewards the scaled epsilon can underflow, and a constant group would then give 0/0.
    advantages: Floats = np.divide(centered, stds + scaled_epsilon, out=np.zeros_like(centered), where=centered != 0)
    return advantages
