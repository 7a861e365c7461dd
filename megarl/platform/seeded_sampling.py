"""Seeded sampling on a CPU. Both engines use it, so a seed gives the same tokens from either."""

import torch
from torch import Tensor

from megarl.core.seeds import derive_seed


def draw(weights: Tensor, seeds: list[int], positions: list[int]) -> Tensor:
    """Sample a token for each row of `weights`, [rows, vocabulary], and return the ids as [rows, 1].

    Sampling inverts the CDF at a uniform number that depends only on the row's seed and position.
    """
    uniform = [[derive_seed(seed, position) / 2**63] for seed, position in zip(seeds, positions, strict=True)]
    cumulative = weights.cumsum(-1, dtype=torch.float64)  # Rows need not sum to one.
    targets = torch.tensor(uniform, dtype=torch.float64, device=weights.device) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, targets, right=True).clamp_(max=weights.shape[1] - 1)
