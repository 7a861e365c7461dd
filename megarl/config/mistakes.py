"""Collects a config's mistakes, so that one error reports them all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from megarl.core.errors import UserError


class Mistakes:
    """The messages of the mistakes that have been found so far."""

    def __init__(self, messages: Iterable[str] = ()) -> None:
        self.messages = list(messages)

    @contextmanager
    def noting(self, prefix: str = "") -> Iterator[None]:
        """Note a UserError in the block, and go on after it."""
        try:
            yield
        except UserError as error:
            self.messages += (prefix + message for message in getattr(error, "messages", [str(error)]))

    def error(self) -> UserError:
        """Return one error that has every message."""
        return _SeveralErrors(list(dict.fromkeys(self.messages)))

    def raise_any(self) -> None:
        if self.messages:
            raise self.error()


class _SeveralErrors(UserError):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __str__(self) -> str:
        count = len(self.messages)
        return self.messages[0] if count == 1 else "\n- ".join([f"The config has {count} mistakes:", *self.messages])
