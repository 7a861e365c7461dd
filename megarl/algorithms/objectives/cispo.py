"""CISPO: the ratio is clipped as a weight without gradient, so a clipped token still learns unless it is gated."""

from dataclasses import replace

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss


class Cispo(Clipped):
    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        config, advantages = self.config, inputs.advantages
        ratio = self.log_ratio(inputs.logprobs, inputs.old_logprobs).detach().exp()
        weight = ratio.clamp(1 - config.cispo_low, 1 + config.cispo_high)
        is_gated = (advantages > 0) & (ratio > 1 + config.clip_high) | (advantages < 0) & (ratio < 1 - config.clip_low)
        return replace(super().token_loss(inputs), loss=-advantages * inputs.logprobs * weight * ~is_gated)
