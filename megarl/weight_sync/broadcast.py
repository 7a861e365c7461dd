"""The transport for engines on their own devices: an NCCL broadcast, or gloo's on a CPU."""

from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from megarl.core.errors import MegarlError
from megarl.engines.pool import EnginePool, PendingCall
from megarl.engines.weight_group import WeightGroupHost, broadcast
from megarl.planning.job import Job
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.gather import is_stage_lead
from megarl.weight_sync.buckets import Bucket


class BroadcastTransport:
    """The lead rank of each pipeline stage forms a process group with all the servers, and broadcasts over it."""

    def __init__(self, job: Job, engines: EnginePool) -> None:
        self._job, self._engines = job, engines
        self._connections = 0
        self._group: Any = None  # Only a lead rank has one.

    def connect(self) -> None:
        """Form a new process group, since an existing one cannot take a replaced server as a member."""
        self._connections += 1
        self._group_name = f"stage-{parallel_state.get_pipeline_model_parallel_rank()}-{self._connections}"
        run_on_all_ranks(self._form_group if is_stage_lead() else lambda: None)

    def send(self, buckets: Iterator[Bucket], version: int) -> None:
        run_on_all_ranks(lambda: self._send(buckets, version))

    def _form_group(self) -> None:
        job, placement = self._job, self._job.placement
        self._abort_group()
        address = job.machines[placement.ranks[dist.get_rank()].node].address
        size = 1 + len(placement.servers) * placement.server_tp
        host = WeightGroupHost(self._group_name, size, job.on_gpu, address)
        joining = self._engines.join_group(host.address)
        self._group = host.join()
        joining.wait()

    def _send(self, buckets: Iterator[Bucket], version: int) -> None:
        """Broadcast each bucket. The next one is gathered while the servers load it."""
        stage_group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        failure: MegarlError | None = None
        receiving: PendingCall | None = None
        for specs, flat in buckets:  # Gathering is collective, so it runs to the end even after a failure.
            if is_stage_lead() and not failure:
                try:
                    if receiving:
                        receiving.wait()
                    receiving = self._engines.receive(self._group_name, specs, version)
                    broadcast(self._group, flat, check=receiving.raise_if_failed)
                except MegarlError as error:
                    self._abort_group()
                    failure = error
            dist.barrier(stage_group)  # The other ranks wait for the servers here, on gloo, not in an NCCL gather.
        if failure:
            raise failure
        if receiving:
            receiving.wait()

    def _abort_group(self) -> None:
        """Drop the group. An NCCL broadcast that no server receives would block every later kernel on the GPU."""
        if self._group and self._job.on_gpu:
            self._group.abort()
        self._group = None
