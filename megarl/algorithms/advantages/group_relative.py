"""Per-episode advantages: GRPO's group-relative ones, and the checks on any estimator's result."""

from collections.abc import Callable

import numpy as np

from megarl.config.schema import AlgorithmConfig, StdKind
from megarl.core.errors import UserError
from megarl.core.records import Floats, Ints, RolloutIndex

# Maps each episode's reward and group number, both [episodes], to its advantage, [episodes].
Estimator = Callable[[Floats, Ints, AlgorithmConfig], Floats]
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def estimate(rewards: Floats, groups: Ints, config: AlgorithmConfig) -> Floats:
    """Return the advantages for `algorithm.advantage=group`. All arrays are [episodes]."""
    return group_advantages(rewards, groups, config.std, config.std_epsilon)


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


def row_advantages(index: RolloutIndex, estimator: Estimator, config: AlgorithmConfig) -> Floats:
    """Run the estimator on the rollout's episodes, and return each row's advantage, [rows], which is its episode's."""
    _, first_row, episode_of = np.unique(index.episode, return_index=True, return_inverse=True)
    advantages = np.asarray(estimator(index.reward[first_row], index.group[first_row], config), np.float64)
    largest_reward = np.abs(index.reward).max(initial=0)
    if largest_reward > _LARGEST_FLOAT32 and not (np.abs(advantages) <= _LARGEST_FLOAT32).all():
        raise UserError(
            f"A reward of size {largest_reward:.0e} gives advantages that float32 cannot hold. Scale the rewards down, "
            "or divide by their standard deviation, as algorithm.advantage=group with algorithm.std=sample does."
        )
    if advantages.shape != first_row.shape or not np.isfinite(advantages).all():
        raise UserError(f"algorithm.advantage: {config.advantage} must return one finite number for each reward.")
    return advantages[episode_of]
