"""Sending the policy's weights to the engines, in bounded buckets."""

from collections import deque
from functools import partial
from typing import TYPE_CHECKING

import torch
from megatron.core import parallel_state

from megarl.errors import RunError
from megarl.job import Job
from megarl.models.hf_files import buckets
from megarl.models.megatron_model import Model
from megarl.records import TensorSpec
from megarl.rollout.push_check import verify_push
from megarl.rollout.weight_group import WeightGroupHost, broadcast
from megarl.trainer.collectives import on_lead, together
from megarl.trainer.gather import is_stage_lead, stage_tensors

if TYPE_CHECKING:  # Replay runs without Ray.
    from megarl.rollout.client import RolloutClient


class WeightPush:
    """The lead of each pipeline stage forms a process group with all the servers, and broadcasts over it."""

    def __init__(self, job: Job, policy: Model, client: "RolloutClient") -> None:
        self._policy, self._client, self._dtype = policy, client, job.dtype
        self._bucket_bytes = job.config.rollout.bucket_mb * 2**20
        self._name = f"stage-{parallel_state.get_pipeline_model_parallel_rank()}"
        self._group = None
        client.result(client.ask("wait_for_servers"))
        if is_stage_lead():
            host = WeightGroupHost(self._name, 1 + job.config.rollout.servers, job.on_gpu)
            joined = client.ask("join_group", host.address)
            self._group = host.join()
            client.result(joined)

    def push(self, version: int) -> None:
        self._all_servers("begin_update")
        together(partial(self._send_all, version))
        self._all_servers("end_update")

    def push_verified(self, version: int, servers_match: bool) -> None:
        """The first push. `servers_match`: they loaded the very files that the policy did."""
        if not servers_match:
            self.push(version)
        verify_push(self._all_servers, partial(self.push, version))

    def _all_servers(self, method: str) -> list[dict[str, str]]:
        results: list[dict[str, str]] = on_lead(lambda: self._client.result(self._client.ask("each_server", method)))
        return results

    def _send_all(self, version: int) -> None:
        tensors = stage_tensors(self._policy)
        try:
            for bucket in buckets(tensors, self._bucket_bytes):
                specs = [TensorSpec(name, tuple(tensor.shape), self._dtype) for name, tensor in bucket.items()]
                flat = torch.cat([tensor.flatten() for tensor in bucket.values()]).view(torch.uint8)
                received = self._client.ask("receive", self._name, specs, version)
                broadcast(self._group, flat, check=partial(self._client.raise_if_failed, received))
                self._client.result(received)
        except RunError:
            deque(tensors, maxlen=0)  # The other ranks are still sending their parts.
            raise
