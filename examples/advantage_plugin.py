"""An advantage estimator of your own: algorithm.advantage=examples/advantage_plugin.py:leave_one_out"""

import numpy as np

from megarl import AlgorithmConfig


def leave_one_out(rewards: np.ndarray, groups: np.ndarray, config: AlgorithmConfig) -> np.ndarray:
    """Each episode's reward less the mean of the others in its group. A group of one gets 0."""
    others = np.bincount(groups)[groups] - 1
    baseline = (np.bincount(groups, rewards)[groups] - rewards) / np.maximum(others, 1)
    return np.where(others > 0, rewards - baseline, 0)
