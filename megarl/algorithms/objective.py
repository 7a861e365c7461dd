"""What an objective is given, what it returns, and the loss built on it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.kl import kl_estimate
from megarl.config.schema import AlgorithmConfig


@dataclass(frozen=True)
class LossInputs:
    """Whole rows, as [rows, response positions]. Values outside `mask` are finite and mean nothing."""

    mask: Tensor
    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    entropy: Tensor
    ref_logprobs: Tensor | None = None


@dataclass(frozen=True)
class TokenLoss:
    """Per-token values, shaped like the inputs. A metric is logged as its mean; a boolean one as its share."""

    loss: Tensor
    metrics: dict[str, Tensor]


Objective = Callable[[LossInputs, AlgorithmConfig], TokenLoss]


def total_loss(
    objective: Objective, inputs: LossInputs, config: AlgorithmConfig, aggregate: Aggregator
) -> tuple[Tensor, dict[str, Tensor]]:
    """The objective less the entropy bonus plus the KL term, and the per-token metrics."""
    result = objective(inputs, config)
    loss, metrics = result.loss, {**result.metrics, "entropy": inputs.entropy}
    if config.entropy_coef:
        loss = loss - config.entropy_coef * inputs.entropy
    if inputs.ref_logprobs is not None:
        metrics["kl"] = kl_estimate(inputs.logprobs, inputs.ref_logprobs, config.kl_estimator)
        loss = loss + config.kl_coef * metrics["kl"]
    return aggregate(loss, inputs.mask), metrics


def needs_every_row(config: AlgorithmConfig) -> bool:
    """Whether a row with no advantage still has a gradient."""
    return bool(config.entropy_coef or config.kl_coef)
