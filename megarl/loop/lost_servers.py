"""Wrappers that replace a lost inference server and retry, so that the loop need not know of it."""

from collections.abc import Callable

from megarl.core.errors import RunError, ServerLost
from megarl.core.records import Event, Notice, Rollout
from megarl.rollout.sources.interface import Evaluation, RolloutSource
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.stop_poller import StopPoller
from megarl.weight_sync.sync import WeightSync


class RestartingWeightSync:
    """A `WeightSync` whose calls survive the loss of a server. Every rank must make the same calls."""

    def __init__(
        self, weight_sync: WeightSync, max_restarts: int, stop_poller: StopPoller, report: Callable[[Event], None]
    ) -> None:
        self._weight_sync, self._max_restarts = weight_sync, max_restarts
        self._stop_poller, self._report = stop_poller, report

    @property
    def restarts(self) -> int:
        """How often servers have been replaced since this process started."""
        return self._weight_sync.restarts

    def activate_trainer(self) -> None:
        """Give shared GPUs to the trainer."""
        self._weight_sync.activate_trainer()

    def push(self, version: int) -> None:
        """Send the policy's weights to the engines. After a stop request, raise `Preempted` instead."""
        self._stop_poller.raise_if_requested()
        self._retry(lambda: self._weight_sync.push(version))

    def with_engines[T](self, request: Callable[[], T]) -> T:
        """Make sure that the engines hold the current weights, and return this rank's result of `request`."""

        def attempt() -> T:
            self._weight_sync.activate_engines()
            return run_on_all_ranks(request)

        return run_on_all_ranks(lambda: self._retry(attempt))

    def _retry[T](self, action: Callable[[], T]) -> T:
        """Run `action`. Each time it loses a server, replace that and run it again, up to `rollout.max_restarts`."""
        restarts = 0
        while True:
            try:
                return action()
            except ServerLost as error:
                restarts += 1
                if restarts > self._max_restarts:
                    raise RunError(
                        f"{error}\nNo further server is started, since rollout.max_restarts is {self._max_restarts}."
                    ) from error
                self._report(Notice(f"starting another server. {error}", warning=True))
                self._weight_sync.replace_lost_engines()


class RestartingSource:
    """A `RolloutSource` whose calls survive the loss of a server, and fail on all ranks if they fail on any."""

    def __init__(self, source: RolloutSource, weight_sync: RestartingWeightSync) -> None:
        self._source, self._weight_sync = source, weight_sync

    def next(self, step: int) -> Rollout:
        """Return the scored rollout that `step` trains on."""
        return self._weight_sync.with_engines(lambda: self._source.next(step))

    def evaluate(self, step: int) -> Evaluation:
        """Evaluate the current weights on the held-out data."""
        return self._weight_sync.with_engines(lambda: self._source.evaluate(step))
