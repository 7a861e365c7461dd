"""Objectives that train only each row's tokens of highest, or of lowest, entropy."""

from dataclasses import replace

import numpy as np
import torch

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss
from megarl.core.records import Ints


class EntropyTop(Clipped):
    """Applies the clipped loss to the fraction `algorithm.entropy_ratio` of each row that has the highest entropy."""

    sign = -1  # Tokens are kept in ascending order of sign * entropy.

    def kept_lengths(self, lengths: Ints) -> Ints:
        return np.clip((lengths * self.config.entropy_ratio).astype(np.int64), np.minimum(lengths, 1), None)

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        mask = inputs.mask
        ranks = (self.sign * inputs.entropy.detach()).where(mask, torch.inf).argsort(stable=True).argsort()
        kept = (mask.sum(-1, keepdim=True).double() * self.config.entropy_ratio).floor().clamp(min=1)
        return replace(super().token_loss(inputs), kept=mask & (ranks < kept))


class EntropyBottom(EntropyTop):
    """Does the same with the tokens of lowest entropy."""

    sign = 1
