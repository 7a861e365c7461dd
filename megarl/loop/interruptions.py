"""Saving the last finished step when an error or a stop request interrupts the run."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from megarl.core.errors import MegarlError, RunError
from megarl.core.records import Notice
from megarl.loop.progress import Progress
from megarl.trainer.checkpointing.manager import CheckpointManager
from megarl.trainer.checkpointing.rollback import Rollback
from megarl.trainer.step_data import MiniBatch
from megarl.trainer.stop_poller import StopPoller

# After a stop request, a step that has already changed the weights is finished if it needs at most this long.
_FINISH_SECONDS = 10


class UpdateGuard:
    """Tracks a step's updates, since weights from between two of them must never be saved."""

    def __init__(self, progress: Progress, rollback: Rollback, stop_poller: StopPoller) -> None:
        self._progress, self._stop_poller, self.rollback = progress, stop_poller, rollback
        self._last_changed_step = progress.step

    @property
    def is_mid_step(self) -> bool:
        """Whether the weights have changed since the last finished step."""
        return self._last_changed_step > self._progress.step

    def iterate(self, minibatches: Sequence[MiniBatch]) -> Iterator[MiniBatch]:
        """Yield a step's mini-batches. The caller trains on each before it asks for the next."""
        if len(minibatches) > 1:
            self.rollback.snapshot()
        started = time.monotonic()
        for done, minibatch in enumerate(minibatches, 1):
            yield minibatch
            self._last_changed_step = self._progress.step + 1
            # Stopping now would lose this step's updates, so a step that is nearly done runs to its end.
            seconds_left = (time.monotonic() - started) / done * (len(minibatches) - done)
            self._stop_poller.may_interrupt = seconds_left > _FINISH_SECONDS
        self._stop_poller.may_interrupt = True


@contextmanager
def finish_write_on_error(checkpoints: CheckpointManager) -> Iterator[None]:
    """Let the checkpoint that is being written complete before an error ends the run, even an error on one rank."""
    try:
        yield
    except Exception:
        checkpoints.join_thread()
        raise


@contextmanager
def checkpoint_on_error(
    progress: Progress, update_guard: UpdateGuard, checkpoints: CheckpointManager
) -> Iterator[None]:
    """Save the last finished step if the block raises on all ranks, as a stop request does, and then raise again.

    An error that only some ranks have is passed on at once, since saving takes every rank.
    """
    try:
        yield
    except MegarlError as cause:
        if not cause.is_on_all_ranks:
            raise
        if update_guard.is_mid_step and not update_guard.rollback.is_possible:
            text = f"step {progress.step + 1} has changed the weights, so nothing is saved; see checkpoint.rollback"
            progress.report(Notice(text, warning=True))
            raise
        progress.enter("save")
        try:
            if update_guard.is_mid_step:
                update_guard.rollback.restore()
            checkpoints.save_last(progress.state)
        except MegarlError as error:
            raise RunError(f"{cause}\nSaving step {progress.step} then failed too: {error}") from cause
        raise
