"""Reduces per-token values to a scalar, using the denominators of the whole mini-batch."""

from dataclasses import dataclass

from torch import Tensor

from megarl.config.schema import Aggregation


@dataclass(frozen=True)
class Aggregator:
    """Computes one micro-batch's part of a mini-batch's aggregate. The parts of any split add up to the whole.

    Attributes:
        mode: The value of `algorithm.aggregation`.
        rows: The number of rows in the mini-batch, including those that were dropped for having no gradient.
        tokens: The number of response tokens in those rows.
        horizon: The divisor of `seq-mean-token-sum-norm`.
        kept_tokens: The number of those tokens that the objective keeps, if it selects some.
    """

    mode: Aggregation
    rows: int
    tokens: int
    horizon: int
    kept_tokens: int = 0

    def __call__(self, values: Tensor, mask: Tensor, kept: Tensor | None = None) -> Tensor:
        """Reduce `values`, [rows, positions], to a scalar over `mask`, or over `kept` if it is given."""
        mask, tokens = (mask, self.tokens) if kept is None else (kept, self.kept_tokens)
        sums = values.where(mask, 0).sum(-1)
        if self.mode == "token-mean":
            return sums.sum() / max(tokens, 1)
        if self.mode == "seq-mean-token-mean":
            sums = sums / mask.sum(-1).clamp(min=1)
        elif self.mode == "seq-mean-token-sum-norm":
            sums = sums / self.horizon
        return sums.sum() / max(self.rows, 1)
