"""Per-token estimators of the KL divergence from the reference policy."""

from torch import Tensor

from megarl.config.schema import KlEstimator


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """Return each token's estimate of KL(policy || reference). All tensors are [rows, positions]."""
    difference = logprobs - ref_logprobs
    if estimator in ("kl", "k1"):
        return difference
    if estimator == "abs":
        return difference.abs()
    if estimator in ("mse", "k2"):
        return difference.square() / 2
    # k3 is capped at 10 anyway. Clamping first keeps an infinite exponential out of the backward pass.
    difference = difference.clamp(-20, 20)
    return ((-difference).expm1() + difference).clamp(max=10)
