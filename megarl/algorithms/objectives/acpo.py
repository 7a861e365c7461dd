"""ACPO: a clipped loss whose clip range adapts to each token's probability."""

import torch
from torch import Tensor

from megarl.algorithms.objectives.clipped import Clipped
from megarl.algorithms.objectives.interface import LossInputs, TokenLoss


class Acpo(Clipped):
    """Bins tokens by probability, and widens each bin's clip range with the standard deviation of its ratios."""

    uses_statistics = True

    def scope_rows(self) -> int | None:
        return None if self.config.acpo_scope == "minibatch" else self.config.acpo_scope

    @torch.no_grad()
    def row_statistics(self, mask: Tensor, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """Return [rows, bins, 3]: each bin's number of tokens, its sum of (ratio - 1), and its sum of (ratio - 1)²."""
        excess = self.log_ratio(logprobs, old_logprobs).double().expm1()
        moments = torch.stack([torch.ones_like(excess), excess, excess.square()], -1) * mask[..., None]
        members = self._bins(logprobs)[..., None] == torch.arange(self.config.acpo_bins, device=mask.device)
        return members.double().mT @ moments

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        assert inputs.statistics is not None
        config, bins = self.config, self._bins(inputs.logprobs)
        count, total, squares = inputs.statistics.unbind(-1)
        count = count.clamp(min=1)
        variance = (squares / count - (total / count).square()).clamp(min=0)
        std = (variance + 1e-8).sqrt().gather(1, bins).to(inputs.logprobs.dtype)
        width = (config.acpo_base + config.acpo_alpha * std).clamp(config.acpo_min, config.acpo_max)

        result = self.clipped(inputs, width, width)
        for number in range(config.acpo_bins):
            result.counts[f"bin{number}/count"] = members = bins == number
            result.metrics[f"bin{number}/deviation"] = std, members
            result.metrics[f"bin{number}/width"] = width, members
        return result

    def _bins(self, logprobs: Tensor) -> Tensor:
        """Return the number of each token's probability bin, [rows, positions]."""
        bins = self.config.acpo_bins
        return (logprobs.detach().exp() * bins).long().clamp(0, bins - 1)
