"""PPO's credit assignment: token rewards, generalised advantage estimation, and the critic's loss."""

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
    """`divergence` is each token's old log-prob less its reference one. The score comes with the last token."""
    rewards = -kl_reward * divergence.astype(np.float64)
    rewards[-1] += score
    return rewards


def generalized_advantages(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """For one row. The value past its end is 0."""
    errors = rewards + gamma * np.append(values[1:].astype(np.float64), 0) - values
    # Each round doubles the span that is summed, so a long row takes few.
    span, decay = 1, gamma * lam
    while span < len(errors):
        errors[:-span] += decay * errors[span:]
        span, decay = 2 * span, decay * decay
    return errors


def whitening_scale(rewards: Floats) -> float:
    """Return a factor for advantages that keeps their squares from overflowing. It is 1 for ordinary rewards."""
    _, exponent = math.frexp(np.abs(rewards).max(initial=0))
    return math.ldexp(1, min(_LARGEST_EXPONENT - exponent, 0))


def whitening(count: float, total: float, squares: float) -> tuple[float, float]:
    """The mean and the deviation of all the rollout's token advantages, from their sums."""
    mean = total / count
    return mean, (max(squares - total * mean, 0) / (count - 1) + 1e-8) ** 0.5


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the clipped value gave it."""
    plain = (values - returns).square()
    bounded = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.where(bounded > plain, bounded, plain), bounded > plain
