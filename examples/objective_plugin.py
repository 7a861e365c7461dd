"""An objective of your own: algorithm.objective=examples/objective_plugin.py:Reinforce"""

from megarl import LossInputs, Objective, TokenLoss


class Reinforce(Objective):
    """The plain policy gradient, without a ratio or a clip."""

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        return TokenLoss(-inputs.advantages * inputs.logprobs, metrics={"probability": inputs.logprobs.exp()})
