"""The one place where the ranks agree on whether a stop was requested during training."""

from collections.abc import Callable

from megarl.core.system.stop import StopRequest
from megarl.trainer.collectives import run_on_all_ranks


class StopPoller:
    """Turns a stop request that reached any rank into a `Preempted` error on every rank.

    Both methods are collectives, so every rank must make the same calls.
    """

    def __init__(self, stop: StopRequest, heartbeat: Callable[[], None]) -> None:
        """`heartbeat` is called at each poll, to tell the launcher that the ranks are not stuck."""
        self._stop, self._heartbeat = stop, heartbeat
        self.may_interrupt = True  # False while this rank would rather finish its step than stop.

    def poll(self) -> None:
        """Send a heartbeat, and raise if a rank that may be interrupted was asked to stop."""
        self._heartbeat()
        run_on_all_ranks(self._stop.check if self.may_interrupt else lambda: None)

    def raise_if_requested(self) -> None:
        """Raise if any rank was asked to stop."""
        run_on_all_ranks(self._stop.check)
