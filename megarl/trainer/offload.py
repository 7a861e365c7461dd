"""Offloading tensors to host memory while they are not needed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor


class Offloaded:
    """A set of tensors that move between the device and host memory together.

    Their storage is freed and allocated again in place, so views and other references are valid after a reload.
    No copy waits for the GPU: only its stream reads and writes the host buffers, and it does so in order.
    """

    def __init__(self, tensors: Iterable[Tensor], scratch: Iterable[Tensor] = (), offload_now: bool = True) -> None:
        """The `scratch` tensors are freed without a copy, and are zero after a reload."""
        preserved, self._scratch = _storages_as_bytes(tensors), _storages_as_bytes(scratch)
        self._storages, self._pairs = preserved + self._scratch, list(_pair_with_host_buffers(preserved))
        self._is_offloaded = False
        if offload_now:
            self.offload()

    def reload(self) -> None:
        """Allocate the tensors on the device again, and copy their values back."""
        if self._is_offloaded:
            for storage in self._storages:
                storage.untyped_storage().resize_(len(storage))
            for on_device, on_host in self._pairs:
                on_device.copy_(on_host, non_blocking=True)
            for storage in self._scratch:
                storage.zero_()
        self._is_offloaded = False

    def offload(self, changed: bool = True, empty_cache: bool = True) -> None:
        """Free the tensors' device memory, after copying them to the host if they have `changed`.

        `empty_cache` also returns the memory to the driver, so that another process can use it.
        """
        if not self._is_offloaded:
            for on_device, on_host in self._pairs if changed else ():
                on_host.copy_(on_device, non_blocking=True)
            for storage in self._storages:
                storage.untyped_storage().resize_(0)
        self._is_offloaded = True
        if empty_cache and any(storage.is_cuda for storage in self._storages):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    @contextmanager
    def on_device(self, changes: bool) -> Iterator[None]:
        """Reload the tensors for the block, and offload them after it. `changes` says whether it writes to them."""
        self.reload()
        try:
            yield
        finally:
            self.offload(changes, empty_cache=False)

    def holds(self, tensor: Tensor) -> bool:
        """Return whether the tensor's values are in this set's host memory, and not on the device."""
        return self._is_offloaded and tensor.untyped_storage() in self._host_buffers

    def read(self, tensor: Tensor, start: int, out: Tensor) -> None:
        """Fill the vector `out` from element `start` of a contiguous tensor that this set `holds`.

        Wait for the GPU first, since its copies to the host may still be under way.
        """
        skip, unfilled = (tensor.storage_offset() + start) * tensor.itemsize, out.view(torch.uint8)
        for buffer in self._host_buffers[tensor.untyped_storage()]:
            piece = buffer[skip : skip + len(unfilled)]
            unfilled[: len(piece)].copy_(piece)
            skip, unfilled = max(skip - len(buffer), 0), unfilled[len(piece) :]

    @cached_property
    def _host_buffers(self) -> dict[torch.UntypedStorage, list[Tensor]]:
        """The pieces of each storage's copy, in order."""
        buffers: dict[torch.UntypedStorage, list[Tensor]] = {}
        for on_device, on_host in self._pairs:
            buffers.setdefault(on_device.untyped_storage(), []).append(on_host)
        return buffers


def _storages_as_bytes(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return each distinct storage behind the tensors as a vector of bytes."""
    owners = {tensor.untyped_storage(): tensor for tensor in tensors}
    return [
        tensor.data.as_strided([storage.nbytes() // tensor.itemsize], [1], 0).view(torch.uint8)
        for storage, tensor in owners.items()
    ]


def _pair_with_host_buffers(storages: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Allocate host memory for the byte vectors, and yield slices of them, each with its slice of that memory.

    torch rounds every pinned allocation up to a power of two. To waste nothing, the vectors are laid end to end over
    one allocation for each binary digit of their total size.
    """
    total, is_pinned = sum(map(len, storages)), any(storage.is_cuda for storage in storages)
    sizes = [1 << digit for digit in range(total.bit_length()) if total >> digit & 1]
    free = [torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned) for size in sizes]
    for remaining in storages:
        while len(remaining):
            buffer = free.pop()
            size = min(len(remaining), len(buffer))
            yield remaining[:size], buffer[:size]
            remaining = remaining[size:]
            if size < len(buffer):
                free.append(buffer[size:])
