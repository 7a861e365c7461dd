"""CISPO, as the ACPO paper's code implements it."""

from dataclasses import replace

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss


class Cispo(Clipped):
    """Weights each log-prob by its clipped, detached ratio, so a token whose weight is clipped still has a gradient.

    A token is masked out only where PPO's clip, `clip_low` and `clip_high`, would have removed its gradient.
    """

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        config, advantages = self.config, inputs.advantages
        ratio = self.log_ratio(inputs.logprobs, inputs.old_logprobs).detach().exp()
        weight = ratio.clamp(1 - config.cispo_low, 1 + config.cispo_high)
        is_masked = (advantages > 0) & (ratio > 1 + config.clip_high)
        is_masked |= (advantages < 0) & (ratio < 1 - config.clip_low)
        return replace(super().token_loss(inputs), loss=-advantages * inputs.logprobs * weight * ~is_masked)
