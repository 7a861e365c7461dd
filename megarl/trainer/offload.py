"""Keeping tensors in host memory while they are not needed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Offloaded:
    """Frees the tensors' storage in place, so that whatever refers to them is still right once they return."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        by_address = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._pairs = [
            (storage, torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda"))
            for storage in by_address.values()
        ]
        self._leave(changed=True)

    @contextmanager
    def on_device(self, changes: bool) -> Iterator[None]:
        for storage, host in self._pairs:
            storage.resize_(host.nbytes)
            storage.copy_(host.untyped_storage())
        try:
            yield
        finally:
            self._leave(changes)

    def _leave(self, changed: bool) -> None:
        for storage, host in self._pairs:
            if changed:
                host.untyped_storage().copy_(storage)
            storage.resize_(0)
