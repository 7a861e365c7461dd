"""The output layer's elementwise work on a chunk of logits: plain torch, or the same formulas compiled.

Liger's, Apple's and Transformer Engine's fused cross-entropy kernels give no gradient of the entropy.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from megarl.planning.hardware import HEAD_BLOCK_ELEMENTS


def shard_sums(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    """Return [positions, 4]: the largest logit, sum(exp(x)), sum(x exp(x)) and the target's x, all at the temperature.

    x is a logit minus the largest. `logits` is [positions, vocabulary shard]. `columns` is [positions, 1], and -1
    where the target is in another shard.
    """
    largest = logits.amax(1, keepdim=True)
    shifted = logits - largest if temperature == 1 else (logits - largest).div_(temperature)
    exps, chosen = shifted.exp(), (logits.gather(1, columns.clamp(min=0)) - largest) / temperature
    total = exps.sum(1, keepdim=True)
    return torch.cat([largest / temperature, total, exps.mul_(shifted).sum(1, keepdim=True), chosen], 1)


def logit_gradient(
    logits: Tensor,
    columns: Tensor,
    terms: Tensor,
    temperature: float,
    has_entropy: bool,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    """Return the gradient of the logits, in `dtype`. It is written to `out`, if given, which may be `logits`.

    `terms` is [positions, 4]: the log of the softmax's denominator, the entropy, and the gradients of the target's
    log-prob and of the entropy, both divided by the temperature.
    """
    log_total, entropy, logprob_grad, entropy_grad = terms.split(1, 1)

    def through_softmax(logits: Tensor, out: Tensor | None = None) -> Tensor:
        logprobs = logits - log_total if temperature == 1 else (logits / temperature).sub_(log_total)
        # d entropy / d logit = -p (log p + entropy)
        slope = torch.addcmul(logprob_grad, logprobs + entropy, entropy_grad) if has_entropy else logprob_grad
        return logprobs.exp_().mul_(-slope) if out is None else torch.mul(logprobs.exp_(), -slope, out=out)

    targets = columns.clamp(min=0)
    at_targets = through_softmax(logits.gather(1, targets)) + logprob_grad.where(columns >= 0, 0)
    return through_softmax(logits, out).to(dtype).scatter_(1, targets, at_targets.to(dtype))


@dataclass(frozen=True)
class LogitKernels:
    """`shard_sums` and `logit_gradient` for a whole chunk. The second may overwrite the logits."""

    sums: Callable[[Tensor, Tensor, float], Tensor]
    gradient: Callable[[Tensor, Tensor, Tensor, float, bool, torch.dtype], Tensor]


@cache
def compiled_kernels() -> LogitKernels:
    """Return the formulas as kernels that hold no temporary of the logits' size. They compile at their first use."""
    return LogitKernels(_compile(shard_sums), _compile(logit_gradient))


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile a function of logits once for any number of positions."""
    # Without `deterministic`, the order of a sum would be chosen by timing, and could differ after a resume.
    compiled = torch.compile(function, dynamic=True, fullgraph=True, options={"deterministic": True})

    def call(logits: Tensor, *others: Any) -> Tensor:
        # The compiler would specialize on a single position, and on the size of the tensor that an input is a view of.
        copies = (other.clone() if isinstance(other, Tensor) else other for other in others)
        return (compiled if len(logits) > 1 else function)(logits, *copies)

    return call


def _blocks(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = max(HEAD_BLOCK_ELEMENTS[logits.device.type] // logits.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (logits, *others)), strict=True)


def _sums_in_blocks(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    return torch.cat([shard_sums(block, own, temperature) for block, own in _blocks(logits, columns)])


def _gradient_in_blocks(
    logits: Tensor, columns: Tensor, terms: Tensor, temperature: float, has_entropy: bool, dtype: torch.dtype
) -> Tensor:
    grad = logits if logits.dtype == dtype else torch.empty_like(logits, dtype=dtype)
    for block, own_columns, own_terms, result in _blocks(logits, columns, terms, grad):
        logit_gradient(block, own_columns, own_terms, temperature, has_entropy, dtype, out=result)
    return grad


TORCH_KERNELS = LogitKernels(_sums_in_blocks, _gradient_in_blocks)
