"""Training only the tokens of highest, or of lowest, entropy in each row."""

from dataclasses import replace

import numpy as np
import torch

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss
from megarl.core.records import Ints


class EntropyTop(Clipped):
    sign = -1

    def kept_lengths(self, lengths: Ints) -> Ints:
        return np.clip((lengths * self.config.entropy_ratio).astype(np.int64), np.minimum(lengths, 1), None)

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        mask = inputs.mask
        places = (self.sign * inputs.entropy.detach()).where(mask, torch.inf).argsort(stable=True).argsort()
        kept = (mask.sum(-1, keepdim=True).double() * self.config.entropy_ratio).floor().clamp(min=1)
        return replace(super().token_loss(inputs), kept=mask & (places < kept))


class EntropyBottom(EntropyTop):
    sign = 1
