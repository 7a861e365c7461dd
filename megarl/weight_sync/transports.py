"""The two ways in which buckets reach the servers. Every rank calls each method."""

import base64
import io
import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.core.errors import MegarlError
from megarl.core.records import TensorSpec
from megarl.engines.weight_group import WeightGroupHost, broadcast
from megarl.planning.job import Job
from megarl.platform.torch_patches import identify_ipc_gpus_by_uuid
from megarl.trainer.collectives import gather_all, run_on_all_ranks, wait_for_rank_zero
from megarl.trainer.gather import is_stage_lead
from megarl.weight_sync.buckets import Bucket

if TYPE_CHECKING:  # Replay runs without Ray.
    from megarl.rollout.sources.live import RolloutClient


class Broadcast:
    """For separate devices. The lead of each pipeline stage forms a process group with all the servers."""

    def __init__(self, job: Job, client: "RolloutClient") -> None:
        self._job, self._client, self._generation = job, client, 0
        self._group: Any = None

    def connect(self) -> None:
        """Again after a server was replaced, since a group cannot take a new member."""
        self._generation += 1
        self._name = f"stage-{parallel_state.get_pipeline_model_parallel_rank()}-{self._generation}"
        run_on_all_ranks(self._join if is_stage_lead() else lambda: None)

    def send(self, buckets: Iterator[Bucket], version: int) -> None:
        run_on_all_ranks(partial(self._send, buckets, version))

    def _join(self) -> None:
        job, placement = self._job, self._job.placement
        self._abort()
        address = job.machines[placement.ranks[dist.get_rank()].node].address
        host = WeightGroupHost(self._name, 1 + len(placement.servers) * placement.server_tp, job.on_gpu, address)
        joined = self._client.ask("join_group", host.address)
        self._group = host.join()
        self._client.result(joined)

    def _send(self, buckets: Iterator[Bucket], version: int) -> None:
        """The next bucket is gathered while the servers load the one before."""
        stage, failure, received = parallel_state.get_tensor_and_data_parallel_group(True), None, None
        for specs, flat in buckets:  # Every rank takes part in the gathering to its end, also after a failure.
            if is_stage_lead() and not failure:
                try:
                    if received:
                        self._client.result(received)
                    received = self._client.ask("receive", self._name, specs, version)
                    broadcast(self._group, flat, check=partial(self._client.raise_if_failed, received))
                except MegarlError as error:
                    self._abort()
                    failure = error
            dist.barrier(stage)  # The others wait for the servers here, over gloo, and not in the next gather.
        if failure:
            raise failure
        if received:
            self._client.result(received)

    def _abort(self) -> None:
        """An NCCL broadcast that no server receives stays on the GPU, and every later kernel queues behind it."""
        if self._group and self._job.on_gpu:
            self._group.abort()
        self._group = None


class SharedMemory:
    """For shared devices, which NCCL refuses. Each rank hands a copy to the server's process on its own device."""

    def __init__(self, job: Job, client: "RolloutClient", device: torch.device) -> None:
        placement, self._client, self._device = job.placement, client, device
        self._beside = [placement.ranks_beside(server) for server in range(len(placement.servers))]
        self._leads = [rank for rank, is_lead in enumerate(gather_all(is_stage_lead())) if is_lead]
        if device.type == "cuda":
            identify_ipc_gpus_by_uuid()
        else:
            torch.multiprocessing.set_sharing_strategy("file_system")  # The default needs a common parent.

    def connect(self) -> None:
        """Handles need no connection."""

    def send(self, buckets: Iterator[Bucket], version: int) -> None:
        for lead in self._leads:
            is_my_stage = lead in dist.get_process_group_ranks(parallel_state.get_tensor_and_data_parallel_group(True))
            while self._send_next(next(buckets, None) if is_my_stage else None, lead, version):
                if self._device.type == "cuda":
                    torch.cuda.ipc_collect()  # Or torch keeps every bucket that another process has opened.

    def _send_next(self, bucket: Bucket | None, lead: int, version: int) -> bool:
        header: list[Any] = [bucket and (bucket[0], bucket[1].numel())]
        dist.broadcast_object_list(header, lead)
        if header[0] is None:
            return False
        specs, size = header[0]
        is_mine = bucket is not None and dist.get_rank() == lead
        flat = bucket[1] if bucket and is_mine else torch.empty(size, dtype=torch.uint8, device=self._device)
        dist.broadcast(flat, lead)
        if flat.is_cuda:
            torch.cuda.synchronize(self._device)  # The bucket is whole, and the GPU free, before a server reads it.
        # A handle is opened exactly once, so only the ranks beside a server make one.
        handles = gather_all(_handle(specs, flat) if any(dist.get_rank() in ranks for ranks in self._beside) else None)
        by_server = [[handles[rank] for rank in ranks] for ranks in self._beside]
        wait_for_rank_zero(lambda: self._client.result(self._client.ask("load_handles", by_server, version)))
        return True


def _handle(specs: list[TensorSpec], flat: Tensor) -> str:
    """SGLang's `flattened_bucket`, whose offsets count bytes."""
    metadata, dtypes = [], [getattr(torch, spec.dtype) for spec in specs]
    sizes = [math.prod(spec.shape) * dtype.itemsize for spec, dtype in zip(specs, dtypes, strict=True)]
    for spec, dtype, size, end in zip(specs, dtypes, sizes, accumulate(sizes), strict=True):
        place = {"start_idx": end - size, "end_idx": end, "numel": size}
        metadata.append(SimpleNamespace(name=spec.name, shape=spec.shape, dtype=dtype, **place))
    buffer = io.BytesIO()
    ForkingPickler(buffer).dump({"flattened_tensor": flat, "metadata": metadata})
    return base64.b64encode(buffer.getvalue()).decode()
