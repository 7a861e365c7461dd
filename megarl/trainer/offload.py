"""Keeping tensors in host memory while they are not needed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Offloaded:
    """Frees the tensors' storage in place, so that whatever refers to them is still right once they return.

    No copy waits for the GPU: only its stream reads and writes the host's memory, and does so in order.
    """

    def __init__(self, tensors: Iterable[Tensor], scratch: Iterable[Tensor] = (), starts_away: bool = True) -> None:
        """`scratch` is freed without a copy, and comes back as zeros."""
        kept, self._scratch = _whole_storages(tensors), _whole_storages(scratch)
        self._wholes, self._pieces = kept + self._scratch, list(_pair_with_host(kept))
        self._is_away = False
        if starts_away:
            self.offload()

    def reload(self) -> None:
        if self._is_away:
            for whole in self._wholes:
                whole.untyped_storage().resize_(len(whole))
            for piece, host in self._pieces:
                piece.copy_(host, non_blocking=True)
            for whole in self._scratch:
                whole.zero_()
        self._is_away = False

    def offload(self, changed: bool = True, for_others: bool = True) -> None:
        """`for_others` also hands the memory back to the driver, for another process to use."""
        if not self._is_away:
            for piece, host in self._pieces if changed else ():
                host.copy_(piece, non_blocking=True)
            for whole in self._wholes:
                whole.untyped_storage().resize_(0)
        self._is_away = True
        if for_others and any(whole.is_cuda for whole in self._wholes):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    @contextmanager
    def on_device(self, changes: bool) -> Iterator[None]:
        self.reload()
        try:
            yield
        finally:
            self.offload(changes, for_others=False)


def _whole_storages(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each storage behind the tensors once, as a vector of bytes."""
    owners = {tensor.untyped_storage(): tensor for tensor in tensors}
    return [
        tensor.data.as_strided([storage.nbytes() // tensor.itemsize], [1], 0).view(torch.uint8)
        for storage, tensor in owners.items()
    ]


def _pair_with_host(wholes: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pieces of the vectors, each with its place in host memory.

    torch rounds every pinned allocation up to a power of two. So the vectors are laid end to end, over one
    allocation for each binary digit of their total size.
    """
    total, is_pinned = sum(map(len, wholes)), any(whole.is_cuda for whole in wholes)
    sizes = [1 << digit for digit in range(total.bit_length()) if total >> digit & 1]
    free = [torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned) for size in sizes]
    for rest in wholes:
        while len(rest):
            room = free.pop()
            size = min(len(rest), len(room))
            yield rest[:size], room[:size]
            rest = rest[size:]
            if size < len(room):
                free.append(room[size:])
