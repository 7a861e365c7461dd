"""Wrappers that replace a lost inference server and retry, so that the loop need not know of it."""

from collections.abc import Callable

from megarl.core.errors import MegarlError, RunError, ServerLost
from megarl.core.records import Event, Notice, Rollout
from megarl.rollout.sources.interface import Evaluation, RolloutSource
from megarl.trainer.collectives import failure_of, run_on_all_ranks
from megarl.trainer.stop_poller import StopPoller
from megarl.weight_sync.sync import WeightSync


class RestartingWeightSync:
    """A `WeightSync` whose calls survive the loss of a server. Every rank must make the same calls."""

    def __init__(
        self, weight_sync: WeightSync, max_restarts: int, stop_poller: StopPoller, report: Callable[[Event], None]
    ) -> None:
        self._weight_sync, self._max_restarts = weight_sync, max_restarts
        self._stop_poller, self._report = stop_poller, report
        self._push_error: MegarlError | None = None

    @property
    def restarts(self) -> int:
        """How often servers have been replaced since this process started."""
        return self._weight_sync.restarts

    def activate_trainer(self) -> None:
        """Give shared GPUs to the trainer."""
        self._weight_sync.activate_trainer()

    def push(self, version: int) -> None:
        """Send the policy's weights to the engines. An error or a stop request is held until `check_push`.

        The step is trained whether or not its push works, so it must be logged before the run ends.
        """
        self._push_error = failure_of(self._push, version)

    def check_push(self) -> None:
        """Raise the last push's error, if it had one."""
        if self._push_error:
            raise self._push_error

    def with_engines[T](self, request: Callable[[int], T], step: int) -> T:
        """Make sure that the engines hold the current weights, and return this rank's result of `request(step)`."""
        losses = 0
        while True:
            try:
                self._weight_sync.activate_engines()
                return run_on_all_ranks(request, step)  # All ranks retry if any of them sees a server lost.
            except ServerLost as error:
                losses += 1
                self._replace_servers(error, losses)

    def _push(self, version: int) -> None:
        self._stop_poller.raise_if_requested()
        losses = 0
        while True:
            try:
                return self._weight_sync.push(version)
            except ServerLost as error:
                losses += 1
                self._replace_servers(error, losses)

    def _replace_servers(self, error: ServerLost, losses: int) -> None:
        """Replace the lost servers, or raise if this call has lost them more than `rollout.max_restarts` times."""
        if losses > self._max_restarts:
            raise RunError(
                f"{error}\nNo further server is started, since rollout.max_restarts is {self._max_restarts}."
            ) from error
        self._report(Notice(f"starting another server. {error}", warning=True))
        self._weight_sync.replace_lost_engines()


class RestartingSource:
    """A `RolloutSource` whose calls survive the loss of a server.

    Any other error, such as a failed restart, is raised on all ranks, so that the run can save before it ends.
    """

    def __init__(self, source: RolloutSource, weight_sync: RestartingWeightSync) -> None:
        self._source, self._weight_sync = source, weight_sync

    def next(self, step: int) -> Rollout:
        """Return the scored rollout that `step` trains on."""
        return run_on_all_ranks(self._weight_sync.with_engines, self._source.next, step)

    def evaluate(self, step: int) -> Evaluation:
        """Evaluate the current weights on the held-out data."""
        return run_on_all_ranks(self._weight_sync.with_engines, self._source.evaluate, step)
