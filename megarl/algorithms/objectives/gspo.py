"""Group sequence policy optimization (GSPO), from arXiv:2507.18071."""

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss


class Gspo(Clipped):
    """Clips one ratio for each row: the geometric mean of its tokens' ratios.

    This is the paper's GSPO-token, in which a token has its row's ratio and its own gradient. It equals GSPO where a
    row has one advantage, and also takes the per-token advantages of a critic or a teacher.
    """

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        mask, logprobs = inputs.mask, inputs.logprobs
        own = self.log_ratio(logprobs.detach(), inputs.old_logprobs)
        of_row = own.where(mask, 0).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)
        log_ratio = of_row + (logprobs - logprobs.detach())
        result = self.clipped(inputs, self.config.clip_low, self.config.clip_high, log_ratio)
        result.metrics["approx_kl"] = own.square() / 2  # By token, as under every other objective.
        return result
