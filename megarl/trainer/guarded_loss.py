"""Handling an objective's exception in the middle of a pass, where raising would leave the other ranks waiting."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megarl.core.errors import MegarlError
from megarl.core.tracebacks import errors_attributed_to
from megarl.trainer.collectives import run_on_all_ranks


class DeferredError:
    """Holds this rank's first error until all ranks can raise it together."""

    def __init__(self, source: str) -> None:
        """`source` names the code that may fail, for the error's message."""
        self._source = source
        self.error: MegarlError | None = None

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Store an exception from the block instead of raising it."""
        try:
            with errors_attributed_to(self._source):
                yield
        except MegarlError as error:
            self.error = self.error or error

    def raise_on_all_ranks(self) -> None:
        """Raise on every rank if any rank holds an error. Every rank must call this."""
        run_on_all_ranks(self._raise)

    def _raise(self) -> None:
        if self.error:
            raise self.error


class GuardedLoss:
    """Wraps a loss so that an exception makes its gradient zero, and the pass can run to its end."""

    def __init__(self, source: str, loss: Callable[..., Tensor]) -> None:
        self._loss, self._deferred = loss, DeferredError(source)

    def __call__(self, batch: Any, *outputs: Tensor) -> Tensor:
        """Return a scalar with the loss's gradient in each of the model's outputs, [rows, longest response].

        The loss's own backward pass runs here, since it can fail too.
        """
        leaves = [output.detach().requires_grad_() for output in outputs]
        gradients: tuple[Tensor, ...] = ()
        if not self._deferred.error:
            with self._deferred.catching():
                # The loss gets copies, since autograd refuses an in-place change to a leaf.
                loss = self._loss(batch, *(leaf.clone() for leaf in leaves))
                gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        stacked = torch.stack(outputs)
        return (stacked * (torch.stack(gradients) if gradients else 0)).sum()

    def check(self) -> None:
        """Raise on every rank if the loss failed on any. Call it before the optimizer steps."""
        self._deferred.raise_on_all_ranks()
