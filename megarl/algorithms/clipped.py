"""The clipped policy loss of PPO and GRPO, with the optional dual clip."""

import torch

from megarl.algorithms.objective import LossInputs, TokenLoss
from megarl.config.schema import AlgorithmConfig


def clipped_loss(inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    log_ratio = inputs.logprobs - inputs.old_logprobs
    if config.log_ratio_clamp is not None:
        log_ratio = log_ratio.clamp(-config.log_ratio_clamp, config.log_ratio_clamp)
    ratio, advantages = log_ratio.exp(), inputs.advantages

    plain = -advantages * ratio
    bounded = -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    is_clipped = bounded > plain
    loss = torch.where(is_clipped, bounded, plain)

    is_capped = torch.zeros_like(is_clipped)
    if config.dual_clip is not None:
        is_capped = (advantages < 0) & (ratio > config.dual_clip)
        loss = torch.where(is_capped, -advantages * config.dual_clip, loss)
    return TokenLoss(loss, {"pg_clipfrac": is_clipped, "pg_clipfrac_lower": is_capped, "ppo_kl": -log_ratio})
