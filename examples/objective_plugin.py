"""Two objective plug-ins. Use one with algorithm.objective=examples/objective_plugin.py:Reinforce"""

from megarl import LossInputs, Objective, TokenLoss


class Reinforce(Objective):
    """The plain policy gradient, with no ratio and no clipping."""

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        loss = -inputs.advantages * inputs.logprobs  # [rows, tokens]
        return TokenLoss(loss, metrics={"probability": inputs.logprobs.exp()})


class DropDriftedRows(Objective):
    """The importance-weighted policy gradient, without the rows that have drifted too far from the old policy."""

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        max_drift = self.config.kwargs.get("max_drift", 0.1)
        log_ratio = inputs.logprobs - inputs.old_logprobs  # [rows, tokens]

        # Padding holds arbitrary values, so a sum over a row must apply the mask.
        lengths = inputs.mask.sum(-1, keepdim=True).clamp(min=1)  # [rows, 1]
        drift = log_ratio.detach().abs().where(inputs.mask, 0).sum(-1, keepdim=True) / lengths  # [rows, 1]
        is_dropped = (drift > max_drift).expand_as(inputs.mask)  # [rows, tokens]

        loss = (-inputs.advantages * log_ratio.exp()).where(~is_dropped, 0)
        return TokenLoss(loss, metrics={"drift": drift, "dropped": is_dropped})
