"""An advantage estimator that reads its own setting."""

import numpy as np

from megarl import AlgorithmConfig


def above_group_mean(rewards: np.ndarray, groups: np.ndarray, config: AlgorithmConfig) -> np.ndarray:
    means = np.bincount(groups, rewards) / np.maximum(np.bincount(groups), 1)
    return config.kwargs["advantage_scale"] * (rewards - means[groups])
