"""The transport for engines on their own devices: an NCCL broadcast, or gloo's on a CPU."""

from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state

from megarl.core.errors import MegarlError
from megarl.core.records import GroupAddress
from megarl.engines.pool import EnginePool
from megarl.engines.weight_group import WeightGroupHost, broadcast
from megarl.models.megatron_model import Model
from megarl.planning.job import Job
from megarl.trainer.collectives import gather_all, is_rank_zero, run_on_all_ranks
from megarl.trainer.gather import is_stage_lead
from megarl.weight_sync.buckets import BucketFormat
from megarl.weight_sync.exchange import LeadExchange
from megarl.weight_sync.schedule import broadcast_order


class BroadcastTransport:
    """The lead rank of each pipeline stage forms a process group with all the servers, and broadcasts over it.

    The servers are told the order of all buckets once. During a push each lead just broadcasts its own, and a
    broadcast ends when the servers have come to it.
    """

    def __init__(self, job: Job, engines: EnginePool, policy: Model) -> None:
        self._job, self._engines, self._exchange = job, engines, LeadExchange(job, policy)
        self._connections = 0
        self._group: Any = None  # Only a lead rank has one.

    def connect(self) -> None:
        """Form new process groups, since an existing one cannot take a replaced server as a member."""
        self._connections += 1
        self._abort_group()
        host = run_on_all_ranks(lambda: self._open_group() if is_stage_lead() else None)
        addresses = [address for address in gather_all(host.address if host else None) if address]
        run_on_all_ranks(self._join, host, addresses)

    def send(self, version: int) -> None:
        run_on_all_ranks(self._send, version)

    def _open_group(self) -> WeightGroupHost:
        job, placement = self._job, self._job.placement
        name = f"stage-{parallel_state.get_pipeline_model_parallel_rank()}-{self._connections}"
        size = 1 + len(placement.servers) * placement.server_tp
        return WeightGroupHost(name, size, job.on_gpu, job.machines[placement.ranks[dist.get_rank()].node].address)

    def _join(self, host: WeightGroupHost | None, addresses: list[GroupAddress]) -> None:
        job, model, joining = self._job, self._job.model.architecture, None
        if is_rank_zero():
            order = broadcast_order(model, job.layout, BucketFormat.of(job.config, model, job.dtype))
            joining = self._engines.join_groups(addresses, [(stage, bucket.specs) for stage, bucket in order])
        if host:
            self._group = host.join()
        if joining:
            joining.wait()

    def _send(self, version: int) -> None:
        """Broadcast each bucket. The next one is prepared while the servers load it, and those of the other stages."""
        receiving = self._engines.receive(version) if is_stage_lead() else None
        failure: MegarlError | None = None
        for _, flat in self._exchange:  # Gathering is collective, so it runs to the end even after a failure.
            if receiving and not failure:
                try:
                    broadcast(self._group, flat, check=receiving.raise_if_failed)
                except MegarlError as error:
                    self._abort_group()
                    failure = error
        if failure:
            raise failure
        if receiving:
            receiving.wait()

    def _abort_group(self) -> None:
        """Abort an NCCL group, since a broadcast that no server receives would block every later kernel on the GPU.

        A gloo group is kept until the servers are replaced. Dropping it would wait for that broadcast.
        """
        if self._group and self._job.on_gpu:
            self._group.abort()
            self._group = None
