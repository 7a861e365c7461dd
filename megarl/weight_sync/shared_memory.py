"""The transport for engines on the trainer's own devices: CUDA IPC, or shared memory on a CPU.

NCCL refuses two members of a process group on one GPU, so a broadcast cannot reach these servers.
"""

import base64
import io
import math
from collections.abc import Iterator
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.core.records import TensorSpec
from megarl.engines.pool import EnginePool
from megarl.planning.job import Job
from megarl.platform.torch_patches import identify_ipc_gpus_by_uuid
from megarl.trainer.collectives import gather_all, wait_for_rank_zero
from megarl.trainer.gather import is_stage_lead
from megarl.weight_sync.buckets import Bucket


class SharedMemoryTransport:
    """Broadcasts each bucket to all trainer ranks. Each then gives the server on its device a handle to its copy."""

    def __init__(self, job: Job, engines: EnginePool, device: torch.device) -> None:
        placement, self._engines, self._device = job.placement, engines, device
        self._ranks_by_server = [placement.ranks_beside(server) for server in range(len(placement.servers))]
        self._has_server = any(dist.get_rank() in ranks for ranks in self._ranks_by_server)
        self._stage_leads = [rank for rank, is_lead in enumerate(gather_all(is_stage_lead())) if is_lead]
        if device.type == "cuda":
            identify_ipc_gpus_by_uuid()
        else:
            torch.multiprocessing.set_sharing_strategy("file_system")  # The default needs a common parent process.

    def connect(self) -> None:
        """Do nothing, since handles need no connection."""

    def send(self, buckets: Iterator[Bucket], version: int) -> None:
        """Send one pipeline stage's buckets after another's. The ranks of all stages take part in each."""
        stage_group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        for lead in self._stage_leads:
            is_own_stage = lead in dist.get_process_group_ranks(stage_group)
            while self._send_bucket(next(buckets, None) if is_own_stage else None, lead, version):
                if self._device.type == "cuda":
                    torch.cuda.ipc_collect()  # Otherwise torch keeps every bucket that another process has opened.

    def _send_bucket(self, bucket: Bucket | None, lead: int, version: int) -> bool:
        """Send the bucket that rank `lead` passes. Return False if it passes None, which ends its stage."""
        header: list[Any] = [bucket and (bucket.specs, bucket.flat.numel())]
        dist.broadcast_object_list(header, lead)
        if header[0] is None:
            return False
        specs, size = header[0]
        if bucket and dist.get_rank() == lead:
            flat = bucket.flat
        else:
            flat = torch.empty(size, dtype=torch.uint8, device=self._device)
        dist.broadcast(flat, lead)
        if flat.is_cuda:
            torch.cuda.synchronize(self._device)  # The server reads it from another process, on another stream.
        # A handle must be opened exactly once, so a rank without a server makes none.
        handles = gather_all(_make_handle(specs, flat) if self._has_server else "")
        by_server = [[handles[rank] for rank in ranks] for ranks in self._ranks_by_server]
        wait_for_rank_zero(lambda: self._engines.load_handles(by_server, version))
        return True


def _make_handle(specs: list[TensorSpec], flat: Tensor) -> str:
    """Serialize a reference to `flat` in SGLang's `flattened_bucket` format, whose offsets count bytes."""
    metadata, dtypes = [], [getattr(torch, spec.dtype) for spec in specs]
    sizes = [math.prod(spec.shape) * dtype.itemsize for spec, dtype in zip(specs, dtypes, strict=True)]
    for spec, dtype, size, end in zip(specs, dtypes, sizes, accumulate(sizes), strict=True):
        offsets = {"start_idx": end - size, "end_idx": end, "numel": size}
        metadata.append(SimpleNamespace(name=spec.name, shape=spec.shape, dtype=dtype, **offsets))
    buffer = io.BytesIO()
    ForkingPickler(buffer).dump({"flattened_tensor": flat, "metadata": metadata})
    return base64.b64encode(buffer.getvalue()).decode()
