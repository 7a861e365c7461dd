"""The learning rate and the clip range as pure functions of the rollout step, so resuming needs no scheduler state."""

import math
from dataclasses import replace

from megarl.config.schema import AlgorithmConfig, OptimConfig


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """Return the learning rate of every update in `step` of `steps`, counted from 1. Warm-up starts above zero."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    length = (config.decay_steps or steps) - config.warmup_steps
    progress = min((step - 1 - config.warmup_steps) / length, 1)
    remaining = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.min_lr + (config.lr - config.min_lr) * remaining


def with_scheduled_clip(config: AlgorithmConfig, step: int, steps: int) -> AlgorithmConfig:
    """Return a copy of the config with the clip range that `algorithm.clip_schedule` gives `step` of `steps`."""
    progress = (step - 1) / max(steps - 1, 1)
    scales = {"constant": 1, "linear_decay": 1 - progress / 2, "cosine_decay": (1 + math.cos(math.pi * progress)) / 2}
    scale = scales[config.clip_schedule]
    return replace(config, clip_low=config.clip_low * scale, clip_high=config.clip_high * scale)
