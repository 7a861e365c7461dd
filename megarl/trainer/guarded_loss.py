"""Keeping an objective's exception on one rank from leaving the others in a collective."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megarl.core.errors import MegarlError
from megarl.core.tracebacks import errors_attributed_to
from megarl.trainer.collectives import run_on_all_ranks


class GuardedLoss:
    """A loss with the same gradient. After an exception the gradient is zero, and the pass runs to its end."""

    def __init__(self, culprit: str, loss: Callable[..., Tensor]) -> None:
        self._culprit, self._loss = culprit, loss
        self._failure: MegarlError | None = None

    def __call__(self, batch: Any, *outputs: Tensor) -> Tensor:
        """Each output is [rows, longest response]. The loss's own backward pass runs here, since it can fail too."""
        leaves = [output.detach().requires_grad_() for output in outputs]
        gradients: tuple[Tensor, ...] = ()
        try:
            with errors_attributed_to(self._culprit):
                if not self._failure:
                    # Copies, since autograd refuses a change in place to a leaf.
                    loss = self._loss(batch, *(leaf.clone() for leaf in leaves))
                    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        except MegarlError as error:
            self._failure = error
        stacked = torch.stack(outputs)
        return (stacked * (torch.stack(gradients) if gradients else 0)).sum()

    def check(self) -> None:
        """Raise on every rank if the loss failed on any. Call it before the optimizer steps."""
        run_on_all_ranks(self._raise_failure)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure
