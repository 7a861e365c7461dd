"""The interface of the two ways in which buckets of weights reach the engines."""

from collections.abc import Iterator
from typing import Protocol

from megarl.weight_sync.buckets import Bucket


class Transport(Protocol):
    """Moves buckets from the trainer to the engines. Every rank calls each method, and an error is raised on all."""

    def connect(self) -> None:
        """Connect to the engines. Call this before the first push, and again after any server is replaced."""

    def send(self, buckets: Iterator[Bucket], version: int) -> None:
        """Send the buckets of this rank's pipeline stage, and return once the engines have loaded those of all stages.

        Drawing a bucket runs the stage's gather collectives. Only the stage's lead rank gets buckets with data.
        """
