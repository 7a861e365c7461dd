"""The interface through which the trainer controls all of a run's engines at once.

`megarl.rollout.engine_pool` implements it over Ray. Code that only uses a pool imports this module, without Ray.
"""

from pathlib import Path
from typing import Protocol

from megarl.core.records import GroupAddress, TensorSpec

# The buckets of a push in order, each with the number of the process group that it is broadcast over.
type BucketOrder = list[tuple[int, list[TensorSpec]]]


class PendingCall(Protocol):
    """A call to the engines that cannot finish until the caller has done its own part, such as a broadcast."""

    def wait(self) -> None:
        """Block until every engine has finished, and raise the error if one failed."""

    def raise_if_failed(self) -> None:
        """Wait a few milliseconds, and raise the error if the call has failed by then."""


class EnginePool(Protocol):
    """Makes the same call to every engine, except in `load_handle`. A result has one entry per engine.

    A call blocks until all engines have finished, unless it returns a `PendingCall`. It raises ServerLost if a server
    has died or hangs. One rank makes each call on behalf of all, except for `wait_until_ready` and where noted.
    """

    def wait_until_ready(self) -> None:
        """Block until every engine has started or restarted."""

    def join_groups(self, addresses: list[GroupAddress], order: BucketOrder) -> PendingCall:
        """Make the engines join these process groups in turn, as their ranks from 1 up, and keep `order`."""

    def begin_update(self) -> None:
        """Pause generation for a weight update."""

    def receive(self, version: int) -> PendingCall:
        """Make the engines receive all the buckets of an update, in the order that `join_groups` gave.

        Every rank that broadcasts calls this, to learn of a failure. The engines receive only once in an update.
        """

    def load_handle(self, engine: int, tp_rank: int, handle: str, version: int) -> PendingCall:
        """Give one TP rank of one engine a handle to weights on its device. The trainer rank there calls this.

        The engine loads once all its TP ranks have a handle. Wait for a call before making the next.
        """

    def load_adapter(self, folder: Path, version: int) -> None:
        """Make the engines replace their adapters with those in a folder. This is the whole of a LoRA update."""

    def end_update(self, version: int) -> None:
        """Resume generation, and allow the steps that need weights of `version` to be sampled."""

    def checksums(self) -> list[dict[str, str]]:
        """Return each engine's checksum of each of its weights."""

    def scramble(self) -> None:
        """Overwrite every weight with noise."""

    def release(self) -> None:
        """Free the engines' weights and KV caches until the next update."""

    def restart(self, even_if_alive: bool) -> None:
        """Start replacing the lost servers, or all of them, and return at once. Call `wait_until_ready` next."""
