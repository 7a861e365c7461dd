"""The trainer's control of the engines: pushing weights, taking turns on shared devices, replacing lost servers."""

import contextlib
from typing import Protocol

from megarl.core.errors import ServerLost
from megarl.engines.pool import EnginePool
from megarl.models.megatron_model import Model
from megarl.planning.job import Job
from megarl.trainer.collectives import run_on_all_ranks, wait_for_rank_zero
from megarl.weight_sync.adapter import AdapterTransport
from megarl.weight_sync.broadcast import BroadcastTransport
from megarl.weight_sync.shared_memory import SharedMemoryTransport
from megarl.weight_sync.transport import Transport
from megarl.weight_sync.verification import verify_push


class TrainerMemory(Protocol):
    """Moves the trainer between the GPU and host memory. Each method does nothing if the tensors are already there.

    The policy's weights move apart from the rest, since a push reads them while the servers take their memory back.
    """

    def offload_state(self) -> None:
        """Offload everything but the policy's weights: optimizer state, gradients and the other models."""

    def reload_state(self) -> None: ...

    def offload_weights(self) -> None:
        """Offload the policy's weights."""

    def reload_weights(self) -> None: ...


class WeightSync:
    """Keeps the engines' weights equal to the policy's. Every rank makes the same calls, and an error is raised on all.

    On shared devices only one side is in GPU memory at a time: `activate_trainer` gives the memory to the trainer, and
    `push` or `activate_engines` gives it back. If the source of rows has no engines, every method does nothing.

    A method raises ServerLost if a server has died or hangs. Call `replace_lost_engines`, and then try it again.
    """

    def __init__(self, job: Job, engines: EnginePool | None) -> None:
        """Make this before the trainer loads: servers on shared devices must size their KV caches in an empty GPU."""
        self._job, self._engines = job, engines
        self._is_shared = job.placement.is_shared
        self._version = job.state.step  # The number of steps that the policy has been trained for.
        self._engines_are_active = True  # They hold a whole set of weights, and can sample.
        self.restarts = 0  # How often this process has replaced servers.
        if engines and self._is_shared:
            run_on_all_ranks(engines.wait_until_ready)
            self._release(engines)

    def attach(self, policy: Model, memory: TrainerMemory) -> None:
        """Connect the loaded trainer to the engines, give them its weights, and verify that a push works."""
        if not (engines := self._engines):
            return
        job, self._memory = self._job, memory
        transport = SharedMemoryTransport if self._is_shared else BroadcastTransport
        self._transport: Transport = (AdapterTransport if job.served_lora else transport)(job, engines, policy)
        run_on_all_ranks(engines.wait_until_ready)
        self._transport.connect()
        if job.served_lora:  # The engines have read the base model, and refuse an adapter that they cannot place.
            return self._push(engines)
        has_float32_weights = any(block.is_partly_float32_on_servers for block in policy.architecture.distinct_blocks)
        if job.resume or not job.model.is_servable or has_float32_weights or job.config.fp8.rollout or self._is_shared:
            self._push(engines)  # In these cases the engines do not hold the weights that the policy loaded.
        verify_push(engines, lambda: self._push(engines))

    def push(self, version: int) -> None:
        """Send the policy's weights to the engines, which tag the tokens that they then sample with `version`."""
        self._version = version
        if self._engines:
            self._push(self._engines)

    def activate_engines(self) -> None:
        """Make the engines ready to sample. This pushes the weights if they have been released or replaced."""
        if self._engines and not self._engines_are_active:
            self._push(self._engines)

    def activate_trainer(self) -> None:
        """On shared devices, have the engines release their memory, and reload the trainer."""
        if self._engines and self._is_shared:
            if self._engines_are_active:
                with contextlib.suppress(ServerLost):  # A lost server holds no memory. The next push replaces it.
                    self._release(self._engines)
            self._memory.reload_state()
            self._memory.reload_weights()

    def replace_lost_engines(self) -> None:
        """Start new servers in place of the lost ones. They get their weights from the next push or activation."""
        if not (engines := self._engines):
            return
        if self._is_shared:
            self._memory.offload_state()
            run_on_all_ranks(self._memory.offload_weights)
        # After a push that failed, the surviving servers may wait in its broadcast forever, so all are replaced.
        wait_for_rank_zero(lambda: engines.restart(even_if_alive=not self._engines_are_active))
        run_on_all_ranks(engines.wait_until_ready)
        self._transport.connect()
        self._engines_are_active = False
        self.restarts += 1
        if self._is_shared:
            self._release(engines)

    def _release(self, engines: EnginePool) -> None:
        self._engines_are_active = False
        wait_for_rank_zero(engines.release)

    def _push(self, engines: EnginePool) -> None:
        self._engines_are_active = False  # It stays so if the push fails.
        if self._is_shared:
            self._memory.reload_weights()
            # Every rank must have made room before any server allocates its weights again.
            run_on_all_ranks(self._memory.offload_state)
        wait_for_rank_zero(engines.begin_update)
        self._transport.send(self._version)
        if self._is_shared:
            run_on_all_ranks(self._memory.offload_weights)  # The servers allocate their KV caches next.
        wait_for_rank_zero(lambda: engines.end_update(self._version))
        self._engines_are_active = True
