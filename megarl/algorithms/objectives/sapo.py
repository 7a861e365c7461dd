"""Soft adaptive policy optimization (SAPO), from arXiv:2511.20347."""

import torch

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss


class Sapo(Clipped):
    """Passes the ratio through a sigmoid, whose slope is 1 at a ratio of 1 and fades on both sides."""

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        config, advantages = self.config, inputs.advantages
        ratio = self.log_ratio(inputs.logprobs, inputs.old_logprobs).exp()
        temperature = torch.where(advantages > 0, config.sapo_tau_positive, config.sapo_tau_negative)
        gate = (temperature * (ratio - 1)).sigmoid()
        return TokenLoss(-advantages * gate * 4 / temperature, {"sapo_weight": 4 * gate * (1 - gate)})
