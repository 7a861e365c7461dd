"""The learning rate as a function of the rollout step, so that resuming has no state to get wrong."""

import math

from megarl.config.schema import OptimConfig


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of every update in `step`, which counts from 1. No step is wasted on a rate of zero."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    length = (config.decay_steps or steps) - config.warmup_steps
    progress = min((step - 1 - config.warmup_steps) / length, 1)
    remaining = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.min_lr + (config.lr - config.min_lr) * remaining
