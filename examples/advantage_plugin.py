"""An advantage plug-in. Use it with algorithm.advantage=examples/advantage_plugin.py:leave_one_out"""

import numpy as np

from megarl import AlgorithmConfig


def leave_one_out(rewards: np.ndarray, groups: np.ndarray, config: AlgorithmConfig) -> np.ndarray:
    """Return each episode's reward minus the mean reward of the others in its group. All arrays are [episodes]."""
    others = np.bincount(groups)[groups] - 1
    sum_of_others = np.bincount(groups, weights=rewards)[groups] - rewards
    baseline = sum_of_others / np.maximum(others, 1)
    return np.where(others > 0, rewards - baseline, 0)  # A group of one has no baseline.
