"""The trainer's side of the servers: giving them weights, taking turns on shared devices, replacing lost ones."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from megarl.core.errors import RunError, ServerLost
from megarl.core.records import Event, Notice
from megarl.models.block_fp8 import quantized_names
from megarl.planning.job import Job
from megarl.trainer.collectives import run_on_all_ranks, wait_for_rank_zero
from megarl.trainer.gather import stage_tensors
from megarl.trainer.trainer import Trainer
from megarl.weight_sync.buckets import flat_buckets
from megarl.weight_sync.transports import Broadcast, SharedMemory
from megarl.weight_sync.verification import verify_push

if TYPE_CHECKING:  # Replay runs without Ray.
    from megarl.rollout.sources.live import RolloutClient


class WeightSync:
    """Every rank makes the same calls. Without a client, as in a replay, they do nothing."""

    def __init__(self, job: Job, client: "RolloutClient | None", report: Callable[[Event], None]) -> None:
        """Call before the trainer loads: on shared devices, the servers must size their caches and leave first."""
        self._job, self._client, self._report = job, client, report
        self._is_shared, self._version = job.placement.is_shared, job.state.step
        self._are_serving, self.replaced = True, 0
        if self._is_shared:
            self._wait_for_servers()
            self._leave()

    def attach(self, trainer: Trainer, device: torch.device) -> None:
        """The first push, which is verified."""
        if not (client := self._client):
            return
        job, self._trainer = self._job, trainer
        fp8 = job.config.fp8
        self._quantized = quantized_names(job.model.architecture, fp8.rollout_skip) if fp8.rollout else frozenset()
        self._wait_for_servers()
        self._transport = SharedMemory(job, client, device) if self._is_shared else Broadcast(job, client)
        self._transport.connect()
        if job.resume or job.model.is_megatron or fp8.rollout or self._is_shared:
            self._push()  # They did not load the very weights that the policy did.
        verify_push(partial(self._ask, "each_server"), self._push)

    def push(self, version: int) -> None:
        self._version = version
        if self._client:
            self._replacing_lost(self._push)

    def serving[T](self, request: Callable[[], T]) -> T:
        """The result of a request to the coordinator, with the servers in their turn."""

        def attempt() -> T:
            if not self._are_serving:
                self._push()
            return run_on_all_ranks(request)

        return run_on_all_ranks(partial(self._replacing_lost, attempt))

    def release_server_memory(self) -> None:
        """Give the trainer its turn on shared devices. A server that is lost has left already."""
        if self._is_shared:
            if self._are_serving:
                with contextlib.suppress(ServerLost):
                    self._leave()
            self._trainer.reload_state()
            self._trainer.reload_weights()

    def vacate(self) -> None:
        """Free shared devices for a last save, even if the coordinator or a worker has died."""
        if self._is_shared and (client := self._client):
            wait_for_rank_zero(client.vacate)
            self._are_serving = False

    def _wait_for_servers(self) -> None:
        assert self._client
        run_on_all_ranks(self._client.wait_for_servers)

    def _leave(self) -> None:
        self._are_serving = False
        self._ask("each_server", "release")

    def _push(self) -> None:
        self._are_serving = False  # Also if this breaks off.
        if self._is_shared:
            self._trainer.reload_weights()
            run_on_all_ranks(
                self._trainer.offload_state
            )  # No server may take its weights back before every rank has left.
        self._ask("each_server", "begin_update")
        limit = self._job.config.rollout.bucket_mb * 2**20
        self._transport.send(
            flat_buckets(stage_tensors(self._trainer.policy.model), self._quantized, limit), self._version
        )
        if self._is_shared:
            run_on_all_ranks(self._trainer.offload_weights)
        self._ask("publish", self._version)
        self._are_serving = True

    def _replacing_lost[T](self, action: Callable[[], T]) -> T:
        restarts = 0
        while True:
            try:
                return action()
            except ServerLost as error:
                if (restarts := restarts + 1) > self._job.config.rollout.max_restarts:
                    raise RunError(f"{error}\nNo more are started in this step; see rollout.max_restarts.") from error
                self._report(Notice(f"starting another server. {error}", warning=True))
                self._replace()

    def _replace(self) -> None:
        """After a push that broke off, the other servers may wait in its broadcast for ever, so all are replaced."""
        if self._is_shared:
            self._trainer.offload_state()
            run_on_all_ranks(self._trainer.offload_weights)
        self._ask("start_replacing", not self._are_serving)
        self._wait_for_servers()
        self._transport.connect()
        self._are_serving, self.replaced = False, self.replaced + 1
        if self._is_shared:
            self._leave()

    def _ask(self, method: str, *arguments: Any) -> Any:
        client = self._client
        assert client
        return wait_for_rank_zero(lambda: client.result(client.ask(method, *arguments)))
