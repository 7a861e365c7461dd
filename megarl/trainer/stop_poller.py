"""The one place where the ranks agree on whether a stop was requested during training.

During a pass, a thread on each rank polls a flag in the process group's store, which a rank sets when it is asked to
stop. Each rank joins one all-reduce over gloo: when it sees the flag, or else when it ends the pass. After a stop, that
all-reduce also settles which micro-batches are skipped, since Megatron's schedule can only be run to its end.
"""

import itertools
import math
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch.distributed as dist

from megarl.core.errors import Preempted
from megarl.core.system.stop import StopRequest
from megarl.models.megatron_model import Model
from megarl.trainer.collectives import all_reduce, run_on_all_ranks, run_on_rank_zero

_POLL_SECONDS = 0.25


def lockstep_sets(model: Model) -> list[int]:
    """Number the sets of ranks that communicate within a micro-batch, and return each rank's number.

    A set is one replica, or the replicas that share their experts. Megatron makes those neighbours in each stage.
    """
    layout = model.layout
    stage_size = layout.ranks // layout.pp
    # Transformer Engine may reduce FP8 scales over a whole stage in every layer.
    width = stage_size if model.kernels.fp8_recipe else math.lcm(layout.tp * layout.cp, layout.ep)
    return [rank % stage_size // width for rank in range(layout.ranks)]


class _PassAgreement:
    """The ranks' one decision about a pass: whether it is stopped, and from which micro-batch on it is skipped."""

    def __init__(self, sets: list[int]) -> None:
        self._own_set, self._set_count = sets[dist.get_rank()], max(sets) + 1
        self._lock = threading.Lock()  # No micro-batch may start between this rank's report and the decision.
        self._started, self._first_skipped = 0, math.inf
        self._is_decided = self.is_stopped = False

    def try_start(self, number: int) -> bool:
        """Record that this rank has reached a micro-batch, and return whether to run it."""
        with self._lock:
            self._started = max(self._started, number + 1)
            return number < self._first_skipped

    def decide(self, should_stop: bool) -> None:
        """Join the pass's all-reduce, unless this rank's other thread already has.

        A micro-batch that one rank of a lockstep set has started must be run by all of them.
        """
        with self._lock:
            if not self._is_decided:
                started = [self._started if number == self._own_set else 0 for number in range(self._set_count)]
                is_stopped, *furthest = all_reduce([should_stop, *started], dist.ReduceOp.MAX)
                self._is_decided, self.is_stopped, self._first_skipped = True, bool(is_stopped), furthest[self._own_set]


class StopPoller:
    """Turns a stop request that reached any rank into a `Preempted` error on every rank.

    Every rank must make the same calls.
    """

    def __init__(self, stop: StopRequest, heartbeat: Callable[[], None]) -> None:
        """`heartbeat` is called for each micro-batch, to tell the launcher that this rank is not stuck."""
        self._stop, self._heartbeat = stop, heartbeat
        self.may_interrupt = True  # False while this rank would rather finish its step than stop.
        assert dist.group.WORLD is not None
        # NCCL holds the store's own connection while it waits for another rank.
        self._store = dist.group.WORLD.get_group_store().clone()
        launch = run_on_rank_zero(uuid.uuid4)  # torchrun's store outlives the ranks that it restarts.
        self._flags = (f"megarl/stop/{launch}/{number}" for number in itertools.count())

    def raise_if_requested(self) -> None:
        """Raise if any rank was asked to stop."""
        run_on_all_ranks(self._stop.check)

    @contextmanager
    def polling(self, model: Model) -> Iterator[Callable[[int], bool]]:
        """Poll during one pass of `model`, and raise after it if a rank that may be interrupted was asked to stop.

        The block gets a function to call before each micro-batch, with its number. That returns False if the
        micro-batch is to be skipped. The block must make no collective of all ranks.
        """
        agreement, flag, has_ended = _PassAgreement(lockstep_sets(model)), next(self._flags), threading.Event()
        errors: list[RuntimeError] = []

        def poll() -> None:
            try:
                self._poll(flag, agreement, has_ended)
            except RuntimeError as error:  # The store or another rank is gone.
                errors.append(error)

        def should_run(number: int) -> bool:
            self._heartbeat()
            if errors:
                raise errors[0]
            return agreement.try_start(number)

        # Nothing waits for the thread, since a store whose host has frozen never answers.
        threading.Thread(target=poll, name="stop-poller", daemon=True).start()
        try:
            yield should_run
            agreement.decide(self._is_requested())  # The thread goes on, to pass a request on to slower ranks.
        finally:
            has_ended.set()
        if agreement.is_stopped:
            error = Preempted()
            error.is_on_all_ranks = True
            raise error

    def _poll(self, flag: str, agreement: _PassAgreement, has_ended: threading.Event) -> None:
        while not has_ended.wait(_POLL_SECONDS):
            if self._is_requested():
                self._store.set(flag, "")
            if self._store.check([flag]):
                agreement.decide(should_stop=True)
                return

    def _is_requested(self) -> bool:
        return self._stop.is_set and self.may_interrupt
