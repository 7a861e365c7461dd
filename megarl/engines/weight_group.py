"""The process group over which one trainer rank broadcasts weights to all servers."""

import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.core.errors import ServerLost
from megarl.core.records import GroupAddress
from megarl.core.system.network import LOOPBACK

_TIMEOUT = timedelta(minutes=10)


class WeightGroupHost:
    """Rank 0 of the group. The servers must be told the address before `join` can return."""

    def __init__(self, name: str, size: int, on_gpu: bool, host: str = LOOPBACK) -> None:
        listener = socket.create_server((host, 0))  # The store's own socket would bind every address.
        self.address = GroupAddress(name, host, listener.getsockname()[1], size, "nccl" if on_gpu else "gloo")
        self._store = dist.TCPStore(
            host, self.address.port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach()
        )

    def join(self) -> Any:
        return _group(self._store, self.address, 0)


def join_group(address: GroupAddress, rank: int) -> Any:
    return _group(dist.TCPStore(address.host, address.port, timeout=_TIMEOUT), address, rank)


def broadcast(group: Any, tensor: Tensor, check: Callable[[], None] | None = None) -> None:
    """Send from rank 0. `check` waits briefly, and raises if a server refused and so will never receive."""
    try:
        work = _start_watched(group, tensor, check) if check else group.broadcast(tensor, 0)
        while check and not work.is_completed():
            check()
        work.wait()
    except RuntimeError as error:
        raise ServerLost(f"The weight push broke off: {error}") from error


def _start_watched(group: Any, tensor: Tensor, check: Callable[[], None]) -> Any:
    """NCCL connects within the first broadcast, and blocks there for ever if a server has died."""
    started: Future[Any] = Future()

    def start() -> None:
        try:
            if tensor.is_cuda:
                torch.cuda.set_device(tensor.device)  # Each thread has its own.
            started.set_result(group.broadcast(tensor, 0))
        except Exception as error:
            started.set_exception(error)

    threading.Thread(target=start, daemon=True).start()
    while not started.done():
        check()
    return started.result()


def _group(store: dist.Store, address: GroupAddress, rank: int) -> Any:
    # The key prefixes that SGLang's side of the group ends up with.
    for prefix in (address.name, f"{address.name}/", "cuda/" if address.backend == "nccl" else "cpu/"):
        store = dist.PrefixStore(prefix, store)
    if address.backend == "nccl":
        # By default torch ends the process when a peer is lost. With 2 it only closes this group.
        with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
            return dist.ProcessGroupNCCL(store, rank, address.size, dist.ProcessGroupNCCL.Options())
    return dist.ProcessGroupGloo(store, rank, address.size, _TIMEOUT)
