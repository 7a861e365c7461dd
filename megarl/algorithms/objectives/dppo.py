"""Divergence proximal policy optimization (DPPO), from arXiv:2602.04879."""

import torch
from torch import Tensor

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss

_TINY = 1e-8  # Keeps the logarithm finite for a token of probability 1.


class Dppo(Clipped):
    """Masks a token once its probability, and not its ratio, has moved too far in its advantage's direction."""

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        config, advantages = self.config, inputs.advantages
        ratio = self.log_ratio(inputs.logprobs, inputs.old_logprobs).exp()
        divergence = self._divergence(inputs.logprobs.detach(), inputs.old_logprobs)
        is_masked = (advantages > 0) & (ratio > 1) & (divergence > config.clip_high)
        is_masked |= (advantages < 0) & (ratio < 1) & (divergence > config.clip_low)
        return TokenLoss(torch.where(is_masked, 0, -advantages * ratio), {"pg_clipfrac": is_masked})

    def _divergence(self, new: Tensor, old: Tensor) -> Tensor:
        """Return the divergence between the policies over two outcomes: the sampled token, and any other."""
        if self.config.dppo_divergence == "tv":
            return (new.exp() - old.exp()).abs()
        new_rest, old_rest = ((-logprobs.expm1()).clamp(min=_TINY) for logprobs in (new, old))
        return old.exp() * (old - new) + old_rest * (old_rest / new_rest).log()
