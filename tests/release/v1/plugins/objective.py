"""An objective that uses every hook: two passes, statistics over pairs of rows, kept tokens, metrics and counts."""

import numpy as np
import torch

from megarl import LossInputs, Objective, TokenLoss


class FirstTokens(Objective):
    """Trains each row's first tokens, weighted by the mean probability within its pair of rows."""

    passes = 2
    uses_statistics = True

    def kept_lengths(self, lengths):
        return np.minimum(lengths, self.config.kwargs["kept_tokens"])

    def scope_rows(self):
        return 2

    def row_statistics(self, mask, logprobs, old_logprobs):
        return torch.stack([(old_logprobs.exp() * mask).sum(1), mask.sum(1).float()], dim=1)

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        kept = inputs.mask & (inputs.mask.cumsum(1) <= self.config.kwargs["kept_tokens"])
        weight = 1 + 100 * inputs.statistics[:, :1] / inputs.statistics[:, 1:].clamp(min=1)
        ratio = (inputs.logprobs - inputs.old_logprobs).exp()
        metrics = {
            "ratio": ratio,
            "kept_share": kept,
            "kept_entropy": (inputs.entropy, kept),
            "reference_logprob": inputs.ref_logprobs,
        }
        loss = -inputs.advantages * ratio * weight / (1 + inputs.pass_number)
        return TokenLoss(loss, metrics, counts={"kept_tokens": kept}, kept=kept)
