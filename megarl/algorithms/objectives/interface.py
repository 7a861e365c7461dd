"""The interface of a policy objective: its inputs, its result, and the total loss built on it."""

from dataclasses import dataclass, field

from torch import Tensor

from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.kl import kl_estimate
from megarl.config.methods import Needs
from megarl.config.schema import AlgorithmConfig
from megarl.core.records import Ints


@dataclass(frozen=True)
class LossInputs:
    """The whole rows of one micro-batch, padded to [rows, positions], where a position is one response token.

    Values outside `mask` are finite and meaningless.

    Attributes:
        mask: True at response tokens and False at padding.
        logprobs: The policy's log-probs of the sampled tokens, with gradient.
        old_logprobs: The log-probs from before the rollout's first update, without gradient.
        advantages: Each token's advantage. Without a critic or a teacher it is constant along a row.
        entropy: The policy's entropy. It has a gradient with `algorithm.entropy_coef` or `Needs.entropy_gradient`.
        ref_logprobs: The reference policy's log-probs, or None if the loss has no use for a reference.
        pass_number: Which of `Objective.passes` this is, counted from 0.
        statistics: [rows, ...]. For each row, the sum of `Objective.row_statistics` over all rows of its scope.
        weights: The importance weights of `algorithm.correction`. `total_loss` applies them; `token_loss` must not.
        fields: The tensors that `Needs.fields` names, each [rows, positions, ...].
    """

    mask: Tensor
    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    entropy: Tensor
    ref_logprobs: Tensor | None = None
    pass_number: int = 0
    statistics: Tensor | None = None
    weights: Tensor | None = None
    fields: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class TokenLoss:
    """An objective's per-token results, each [rows, positions].

    Attributes:
        loss: Each token's loss, before aggregation.
        metrics: Values logged as `train/NAME`. A boolean tensor is logged as a fraction of all the rollout's tokens,
            and any other as its mean over the computed tokens. A pair `(values, mask)` is the mean over that mask.
            A plain number counts as that value at every token of the micro-batch.
        counts: Boolean tensors, logged as `train/NAME` with their number of true tokens, or numbers, which are summed.
        kept: The tokens to aggregate, in place of the mask. `Objective.kept_lengths` must count them.
    """

    loss: Tensor
    metrics: dict[str, Tensor | float | tuple[Tensor, Tensor]] = field(default_factory=dict)
    counts: dict[str, Tensor | float] = field(default_factory=dict)
    kept: Tensor | None = None


class Objective:
    """A policy loss. A subclass defines `token_loss`.

    The trainer skips rows whose advantage is 0. If the loss has a gradient there, set `needs = Needs(all_rows=True)`.
    A built-in objective declares `needs` and `passes` in its entry in `megarl/config/methods.py`.

    Attributes:
        needs: What the trainer must compute for this objective.
        passes: How many times the trainer goes through all the mini-batches of a rollout.
        uses_statistics: Whether the trainer calls `row_statistics` and fills `LossInputs.statistics`.
        config: The `algorithm` section, with the clip range of the current step.
    """

    needs = Needs()
    passes = 1
    uses_statistics = False

    def __init__(self, config: AlgorithmConfig) -> None:
        self.config = config

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        """Return each token's loss and metrics for one micro-batch."""
        raise NotImplementedError

    def kept_lengths(self, lengths: Ints) -> Ints:
        """Return how many tokens of each row `TokenLoss.kept` will hold, given the response lengths, [rows].

        The mini-batch's denominator is computed from this before any forward pass.
        """
        return lengths

    def scope_rows(self) -> int | None:
        """Return how many consecutive rows form a scope and share statistics. None means the whole mini-batch."""
        return None

    def row_statistics(self, mask: Tensor, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        """Return statistics of each row, [rows, ...], without gradient.

        The trainer sums them over each scope, across micro-batches and ranks.
        """
        raise NotImplementedError

    def total_loss(self, inputs: LossInputs, aggregate: Aggregator) -> TokenLoss:
        """Return these rows' part of the mini-batch's loss as a scalar, with the entropy bonus and the KL term."""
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
