"""The interface of the ways in which weights or adapters reach the engines."""

from typing import Protocol


class Transport(Protocol):
    """Moves the policy's weights to the engines. Every rank calls each method, and an error is raised on all."""

    def connect(self) -> None:
        """Connect to the engines. Call this before the first push, and again after any server is replaced."""

    def send(self, version: int) -> None:
        """Send the current weights, and return once the engines have loaded those of all pipeline stages."""
