"""What an objective is given, what it returns, and the loss built on it."""

from dataclasses import dataclass, field

from torch import Tensor

from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.kl import kl_estimate
from megarl.config.schema import AlgorithmConfig
from megarl.core.records import Ints


@dataclass(frozen=True)
class LossInputs:
    """Whole rows, as [rows, response positions]. Values outside `mask` are finite and mean nothing."""

    mask: Tensor
    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    entropy: Tensor
    ref_logprobs: Tensor | None = None
    pass_number: int = 0  # For an objective that goes over each rollout more than once.
    statistics: Tensor | None = None  # For each row, the sum of `row_statistics` over the rows of its scope.
    weights: Tensor | None = None  # The correction's. `total_loss` applies them, so `token_loss` must not.


@dataclass(frozen=True)
class TokenLoss:
    """Per-token values, shaped like the inputs."""

    loss: Tensor
    # Logged as train/NAME: a boolean's share of all tokens, or else the mean, over the mask that is paired with it.
    metrics: dict[str, Tensor | tuple[Tensor, Tensor]] = field(default_factory=dict)
    counts: dict[str, Tensor] = field(default_factory=dict)  # Booleans, logged as their number.
    kept: Tensor | None = None  # Replaces the mask in the aggregation; see `Objective.kept_lengths`.


class Objective:
    """A policy loss. A subclass defines `token_loss`, which must have no gradient where the advantage is 0."""

    passes = 1  # Over all mini-batches of a rollout.
    uses_statistics = False

    def __init__(self, config: AlgorithmConfig) -> None:
        self.config = config

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        raise NotImplementedError

    def kept_lengths(self, lengths: Ints) -> Ints:
        """How many of each row's tokens `TokenLoss.kept` holds. Denominators need that before any pass."""
        return lengths

    def scope_rows(self) -> int | None:
        """How many consecutive rows share their statistics. None is the whole mini-batch."""
        return None

    def row_statistics(self, mask: Tensor, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """[rows, ...] without gradient, to be summed over each scope however its rows are packed or spread."""
        raise NotImplementedError

    def total_loss(self, inputs: LossInputs, aggregate: Aggregator) -> TokenLoss:
        """These rows' share of the objective, less the entropy bonus, plus the KL term."""
        config, result = self.config, self.token_loss(inputs)
        loss = aggregate(
            result.loss if inputs.weights is None else result.loss * inputs.weights, inputs.mask, result.kept
        )
        metrics = {**result.metrics, "entropy": inputs.entropy}
        if config.entropy_coef:
            loss = loss - config.entropy_coef * aggregate(inputs.entropy, inputs.mask)
        if inputs.ref_logprobs is not None and config.kl_coef:
            metrics["kl"] = kl = kl_estimate(inputs.logprobs, inputs.ref_logprobs, config.kl_estimator)
            loss = loss + config.kl_coef * aggregate(kl, inputs.mask)
        return TokenLoss(loss, metrics, result.counts)
