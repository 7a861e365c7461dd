"""The interface through which the trainer controls all of a run's engines at once.

`megarl.rollout.engine_pool` implements it over Ray. Code that only uses a pool imports this module, without Ray.
"""

from typing import Protocol

from megarl.core.records import GroupAddress, TensorSpec


class PendingCall(Protocol):
    """A call to the engines that cannot finish until the caller has done its own part, such as a broadcast."""

    def wait(self) -> None:
        """Block until every engine has finished, and raise the error if one failed."""

    def raise_if_failed(self) -> None:
        """Wait a few milliseconds, and raise the error if the call has failed by then."""


class EnginePool(Protocol):
    """Calls the `Engine` method of the same name on every engine. A list has one entry per engine.

    A call blocks until all engines have finished, unless it returns a `PendingCall`. It raises ServerLost if a server
    has died or hangs. One rank makes each call on behalf of all, except for `wait_until_ready`.
    """

    def wait_until_ready(self) -> None:
        """Block until every engine has started or restarted."""

    def join_group(self, address: GroupAddress) -> PendingCall:
        """Make the engines join a process group for weight broadcasts, as its ranks from 1 up."""

    def begin_update(self) -> None:
        """Pause generation for a weight update."""

    def receive(self, group: str, specs: list[TensorSpec], version: int) -> PendingCall:
        """Make the engines receive one bucket from the named group's broadcast."""

    def load_handles(self, handles: list[list[str]], version: int) -> None:
        """Load one bucket from shared memory. `handles[engine][tp_rank]` points to a copy on that rank's device."""

    def end_update(self, version: int) -> None:
        """Resume generation, and allow the steps that need weights of `version` to be sampled."""

    def checksums(self) -> list[dict[str, str]]:
        """Return each engine's checksum of each of its weights."""

    def scramble(self) -> None:
        """Overwrite every weight with noise."""

    def release(self) -> None:
        """Free the engines' weights and KV caches until the next update."""

    def release_or_stop(self) -> None:
        """Free the engines' memory for good, even if the coordinator has died. This never raises."""

    def restart(self, even_if_alive: bool) -> None:
        """Start replacing the lost servers, or all of them, and return at once. Call `wait_until_ready` next."""
