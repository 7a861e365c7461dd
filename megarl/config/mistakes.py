"""Collects a config's mistakes, so that one error reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from megarl.core.errors import UserError


class Mistakes:
    """The messages of the mistakes that have been found so far."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def noting(self, prefix: str = "") -> Iterator[None]:
        """Note a UserError in the block, and go on after it."""
        try:
            yield
        except UserError as error:
            self.messages += (prefix + message for message in getattr(error, "messages", [str(error)]))

    def raise_any(self) -> None:
        """Raise one UserError that has every message, if there is any."""
        if self.messages:
            raise _SeveralErrors(list(dict.fromkeys(self.messages)))


class _SeveralErrors(UserError):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __str__(self) -> str:
        count = len(self.messages)
        return self.messages[0] if count == 1 else "\n- ".join([f"The config has {count} mistakes:", *self.messages])
