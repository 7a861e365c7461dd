"""Token values to one number, with the whole mini-batch's denominators."""

from dataclasses import dataclass

from torch import Tensor

from megarl.config.schema import Aggregation


@dataclass(frozen=True)
class Aggregator:
    """Gives some rows' share of their mini-batch's aggregate, so the shares of any split add up to it."""

    mode: Aggregation
    rows: int  # Of the whole mini-batch, with the rows that were dropped for having no gradient.
    tokens: int
    horizon: int
    kept_tokens: int = 0  # Where an objective keeps only some of each row's.

    def __call__(self, values: Tensor, mask: Tensor, kept: Tensor | None = None) -> Tensor:
        mask, tokens = (mask, self.tokens) if kept is None else (kept, self.kept_tokens)
        sums = values.where(mask, 0).sum(-1)
        if self.mode == "token-mean":
            return sums.sum() / max(tokens, 1)
        if self.mode == "seq-mean-token-mean":
            sums = sums / mask.sum(-1).clamp(min=1)
        elif self.mode == "seq-mean-token-sum-norm":
            sums = sums / self.horizon
        return sums.sum() / max(self.rows, 1)
