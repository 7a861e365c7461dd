"""The clipped policy loss of PPO, GRPO and DAPO, with the optional dual clip."""

from dataclasses import replace

import torch
from torch import Tensor

from megarl.algorithms.objectives.interface import LossInputs, Objective, TokenLoss
from megarl.config.schema import AlgorithmConfig

_RATIO_METRICS = {"pg_clipfrac", "pg_clipfrac_lower", "clip_fraction", "ppo_kl", "approx_kl"}


class Clipped(Objective):
    """Minimizes max(-A * ratio, -A * clip(ratio)), where A is the advantage."""

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        return self.clipped(inputs, self.config.clip_low, self.config.clip_high)

    def log_ratio(self, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """Return the log of the probability ratio, [rows, positions], clamped by `algorithm.log_ratio_clamp`."""
        bound = self.config.log_ratio_clamp
        return logprobs - old_logprobs if bound is None else (logprobs - old_logprobs).clamp(-bound, bound)

    def clipped(
        self, inputs: LossInputs, low: float | Tensor, high: float | Tensor, log_ratio: Tensor | None = None
    ) -> TokenLoss:
        """Return the loss with the ratio clipped to [1 - low, 1 + high]. A tensor gives each token its own bound.

        `log_ratio` takes the place of each token's own.
        """
        if log_ratio is None:
            log_ratio = self.log_ratio(inputs.logprobs, inputs.old_logprobs)
        ratio, advantages = log_ratio.exp(), inputs.advantages
        unclipped, clipped = -advantages * ratio, -advantages * ratio.clamp(min=1 - low).clamp(max=1 + high)
        is_clipped = clipped > unclipped
        loss = torch.where(is_clipped, clipped, unclipped)

        is_capped = torch.zeros_like(is_clipped)
        if (cap := self.config.dual_clip) is not None:
            is_capped = (advantages < 0) & (ratio > cap)
            loss = torch.where(is_capped, -advantages * cap, loss)
        result = TokenLoss(loss, {"pg_clipfrac": is_clipped, "pg_clipfrac_lower": is_capped, "ppo_kl": -log_ratio})
        result.metrics["clip_fraction"] = (ratio < 1 - low) | (ratio > 1 + high), inputs.mask
        result.metrics["approx_kl"] = log_ratio.square() / 2
        return result


@torch.no_grad()
def with_ratio_metrics(result: TokenLoss, inputs: LossInputs, config: AlgorithmConfig) -> TokenLoss:
    """Add the clipped loss's metrics that an objective has not reported itself, so that any two runs compare."""
    if result.metrics.keys() >= _RATIO_METRICS:
        return result
    return replace(result, metrics=Clipped(config).token_loss(inputs).metrics | result.metrics)
