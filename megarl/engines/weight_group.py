"""The process group over which one trainer rank broadcasts weights to all servers.

It is separate from torch's default group, since the servers are not members of that one.
"""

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
    """The trainer's end of the group, which is its rank 0. Give `address` to the servers, and then call `join`."""

    def __init__(self, name: str, size: int, on_gpu: bool, host: str = LOOPBACK) -> None:
        listener = socket.create_server((host, 0))  # The store's own socket would listen on every interface.
        self.address = GroupAddress(name, host, listener.getsockname()[1], size, "nccl" if on_gpu else "gloo")
        self._store = dist.TCPStore(
            host, self.address.port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach()
        )

    def join(self) -> Any:
        """Return the process group. This blocks until the servers have joined too."""
        return _make_group(self._store, self.address, 0)


def join_group(address: GroupAddress, rank: int) -> Any:
    """Join the group as an engine, and return it. The local engine uses this, and SGLang has its own."""
    return _make_group(dist.TCPStore(address.host, address.port, timeout=_TIMEOUT), address, rank)


def broadcast(group: Any, tensor: Tensor, check: Callable[[], None] | None = None) -> None:
    """Broadcast `tensor` from rank 0, and raise ServerLost if that fails.

    `check` is called repeatedly meanwhile. It should wait briefly, and raise if a server will never receive.
    """
    try:
        work = _start_in_thread(group, tensor, check) if check else group.broadcast(tensor, 0)
        while check and not work.is_completed():
            check()
        work.wait()
    except RuntimeError as error:
        raise ServerLost(f"The weight push broke off: {error}") from error


def _start_in_thread(group: Any, tensor: Tensor, check: Callable[[], None]) -> Any:
    """Start a broadcast on another thread. NCCL connects in the first one, and blocks forever if a server is dead."""
    started: Future[Any] = Future()

    def start() -> None:
        try:
            if tensor.is_cuda:
                torch.cuda.set_device(tensor.device)  # The current device is set per thread.
            started.set_result(group.broadcast(tensor, 0))
        except Exception as error:
            started.set_exception(error)

    threading.Thread(target=start, daemon=True).start()
    while not started.done():
        check()
    return started.result()


def _make_group(store: dist.Store, address: GroupAddress, rank: int) -> Any:
    # The store's keys must have the prefixes that SGLang's side of the group gives them.
    for prefix in (address.name, f"{address.name}/", "cuda/" if address.backend == "nccl" else "cpu/"):
        store = dist.PrefixStore(prefix, store)
    if address.backend == "nccl":
        # By default torch ends the process when a peer is lost. With 2 it only closes this group.
        with mock.patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
            return dist.ProcessGroupNCCL(store, rank, address.size, dist.ProcessGroupNCCL.Options())
    return dist.ProcessGroupGloo(store, rank, address.size, _TIMEOUT)
