"""PPO's per-token rewards, generalized advantage estimation (GAE), whitening and the value loss."""

import math

import numpy as np
import torch
from torch import Tensor

from megarl.config.schema import AlgorithmConfig
from megarl.core.records import Floats

_LARGEST_EXPONENT = 24  # Far above ordinary rewards, and far enough above the epsilon of `whitening` to ignore it.


def estimate(rewards: Floats, values: Floats, config: AlgorithmConfig) -> Floats:
    """Return one row's advantages for `algorithm.advantage=gae`. All arrays are [tokens]."""
    return generalized_advantages(rewards, values, config.gamma, config.lam)


def token_rewards(score: float, divergence: Floats, kl_reward: float) -> Floats:
    """Return one row's per-token rewards, [tokens]: the KL penalty, plus the episode's score on the last token.

    `divergence` is each token's old log-prob minus its reference log-prob.
    """
    rewards = -kl_reward * divergence.astype(np.float64)
    rewards[-1] += score
    return rewards


def generalized_advantages(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Return GAE for one row. All arrays are [tokens], and the value after the last token is 0."""
    td_errors = rewards + gamma * np.append(values[1:].astype(np.float64), 0) - values
    # A parallel scan: each round doubles the number of terms summed, so a row takes log2(tokens) rounds.
    span, decay = 1, gamma * lam
    while span < len(td_errors):
        td_errors[:-span] += decay * td_errors[span:]
        span, decay = 2 * span, decay * decay
    return td_errors


def whitening_scale(rewards: Floats) -> float:
    """Return a factor for advantages that keeps their squares from overflowing. It is 1 for ordinary rewards."""
    _, exponent = math.frexp(np.abs(rewards).max(initial=0))
    return math.ldexp(1, min(_LARGEST_EXPONENT - exponent, 0))


def whitening(count: float, total: float, squares: float) -> tuple[float, float]:
    """Return the mean and standard deviation of `count` advantages, given their sum and their sum of squares."""
    mean = total / count
    return mean, (max(squares - total * mean, 0) / (count - 1) + 1e-8) ** 0.5


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return PPO's clipped squared error, and where the clipped value set it. All tensors are [rows, positions]."""
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.where(clipped > unclipped, clipped, unclipped), clipped > unclipped
