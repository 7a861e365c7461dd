"""AR-Lopti: advantage reweighting (AR) and low-probability token isolation (Lopti)."""

from dataclasses import replace

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss


class ArLopti(Clipped):
    """Scales advantages by the old probability, and trains unlikely and likely tokens in two separate passes."""

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        config, probability = self.config, inputs.old_logprobs.exp()
        advantages = (config.ar_alpha * probability + config.ar_tau) * inputs.advantages
        advantages = advantages.where(inputs.advantages > 0, advantages * config.ar_negative_weight)
        is_unlikely = probability < abs(config.lopti_threshold)
        trains_unlikely = (inputs.pass_number == 0) == (config.lopti_threshold > 0)
        result = super().token_loss(replace(inputs, advantages=advantages * (is_unlikely == trains_unlikely)))
        result.metrics["lopti_low_prob_ratio"] = is_unlikely, inputs.mask
        return result
