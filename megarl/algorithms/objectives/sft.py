"""Supervised fine-tuning (SFT)."""

from megarl.algorithms.objectives.interface import LossInputs, Objective, TokenLoss


class Sft(Objective):
    """Minimizes the negative log-likelihood of every output token, whatever its reward."""

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        return TokenLoss(-inputs.logprobs)
