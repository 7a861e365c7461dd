"""The transport for engines on the trainer's own devices: CUDA IPC, or shared memory on a CPU.

NCCL refuses two members of a process group on one GPU, so a broadcast cannot reach these servers.
"""

import base64
import io
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.core.errors import MegarlError
from megarl.core.records import TensorSpec
from megarl.engines.pool import EnginePool, PendingCall
from megarl.models.megatron_model import Model
from megarl.planning.job import Job
from megarl.platform.torch_patches import identify_ipc_gpus_by_uuid
from megarl.trainer.collectives import run_on_all_ranks
from megarl.weight_sync.buckets import spec_bytes
from megarl.weight_sync.exchange import Packed, SharedExchange


class SharedMemoryTransport:
    """Each trainer rank collects what the server on its device needs, and gives that server handles to it."""

    def __init__(self, job: Job, engines: EnginePool, policy: Model) -> None:
        placement, self._engines, self._device = job.placement, engines, policy.device
        self._exchange = SharedExchange(job, policy)
        self._beside: tuple[int, int] | None = None  # The server on this rank's device, and its TP rank there.
        for server in range(len(placement.servers)):
            if dist.get_rank() in (ranks := placement.ranks_beside(server)):
                self._beside = server, ranks.index(dist.get_rank())
        self._loading: tuple[PendingCall, Tensor] | None = None  # The call in flight, and the buffer that it reads.
        if self._device.type == "cuda":
            identify_ipc_gpus_by_uuid()
        else:
            torch.multiprocessing.set_sharing_strategy("file_system")  # The default needs a common parent process.

    def connect(self) -> None:
        """Do nothing, since handles need no connection."""

    def send(self, version: int) -> None:
        run_on_all_ranks(self._send, version)

    def _send(self, version: int) -> None:
        """Hand over each round's weights. The next round is exchanged while the server loads them."""
        failure: MegarlError | None = None
        for packed in self._exchange:  # The exchange is collective, so it runs to the end even after a failure.
            try:
                self._finish_loading()
            except MegarlError as error:  # All ranks beside that server get it in the same round.
                failure = error
            if not failure:
                self._start_loading(packed, version)
            del packed  # The last buffer must be free by the time that `_finish_loading` collects it.
        if failure:
            raise failure
        self._finish_loading()

    def _start_loading(self, packed: Packed, version: int) -> None:
        if not self._beside:  # A handle must be opened exactly once, so a rank without a server makes none.
            return
        if packed.flat.is_cuda:
            torch.cuda.synchronize(self._device)  # The server reads it from another process, on another stream.
        self._loading = self._engines.load_handle(*self._beside, _make_handle(*packed), version), packed.flat

    def _finish_loading(self) -> None:
        try:
            if self._loading:
                self._loading[0].wait()
        finally:
            self._loading = None
            if self._device.type == "cuda":
                torch.cuda.ipc_collect()  # Otherwise torch keeps every buffer that another process has opened.


def _make_handle(specs: list[TensorSpec], flat: Tensor) -> str:
    """Serialize a reference to `flat` in SGLang's `flattened_bucket` format, whose offsets count bytes."""
    metadata, sizes = [], [spec_bytes(spec) for spec in specs]
    for spec, size, end in zip(specs, sizes, accumulate(sizes), strict=True):
        offsets = {"start_idx": end - size, "end_idx": end, "numel": size}
        metadata.append(SimpleNamespace(name=spec.name, shape=spec.shape, dtype=getattr(torch, spec.dtype), **offsets))
    buffer = io.BytesIO()
    ForkingPickler(buffer).dump({"flattened_tensor": flat, "metadata": metadata})
    return base64.b64encode(buffer.getvalue()).decode()
