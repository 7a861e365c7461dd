"""Bringing a rank's slices of a checkpoint to host memory."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from megarl.checkpoint.megatron_writer import PendingSlice
from megarl.trainer.checkpointing.local_slices import LocalSlice
from megarl.trainer.offload import Offloaded


class HostCopy:
    """Reads one model's slices from the device or, where they are offloaded, from the host without reloading them."""

    def __init__(self, slices: Sequence[LocalSlice], offloaded: Sequence[Offloaded]) -> None:
        self._slices, self._offloaded = slices, offloaded
        self._copies: list[Tensor] = []  # Kept between saves, since touching new pages takes longer than the copy.

    def copy_all(self) -> list[PendingSlice]:
        """Copy every slice now, so that training can go on. The result is valid until the next call."""
        if not self._copies:
            starts = [0, *accumulate(-(-local.nbytes // 64) * 64 for local in self._slices)]
            memory = np.empty(starts.pop(), np.uint8)
            self._copies = [_tensor_in(memory, at, local) for at, local in zip(starts, self._slices, strict=True)]
        return [
            PendingSlice(local.slice, local.tensor.dtype, self._copy(local, copy).detach)
            for local, copy in zip(self._slices, self._copies, strict=True)
        ]

    def stream(self) -> list[PendingSlice]:
        """Return slices that pass through one small buffer as they are written. Training must wait for that."""
        memory = np.empty(max((local.nbytes for local in self._slices), default=0), np.uint8)
        return [
            PendingSlice(local.slice, local.tensor.dtype, partial(self._copy, local, _tensor_in(memory, 0, local)))
            for local in self._slices
        ]

    def _copy(self, local: LocalSlice, out: Tensor) -> Tensor:
        if holder := next((each for each in self._offloaded if each.holds(local.tensor)), None):
            holder.read(local.tensor, local.start, out)
        else:
            out.copy_(local.view())
        return out


def _tensor_in(memory: np.ndarray, offset: int, local: LocalSlice) -> Tensor:
    """Return a vector for a slice, with a storage of exactly its size. torch's writer would copy a mere view."""
    return torch.frombuffer(memory, dtype=local.tensor.dtype, count=local.slice.elements, offset=offset)
