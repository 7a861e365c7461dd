"""Collects a config's mistakes, so that one error reports them all."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from megarl.core.errors import UserError


class Mistakes:
    """The messages of the mistakes that have been found so far."""

    def __init__(self, messages: Iterable[str] = ()) -> None:
        self.messages = list(messages)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Note a UserError in the block, and go on after it."""
        try:
            yield
        except UserError as error:
            self.messages += _messages_of(error)

    def error(self) -> UserError:
        """Return one error that has every message."""
        messages = list(dict.fromkeys(self.messages))
        return UserError(messages[0]) if len(messages) == 1 else _SeveralErrors(messages)

    def raise_any(self) -> None:
        if self.messages:
            raise self.error()


@contextmanager
def prefixing_errors(prefix: str) -> Iterator[None]:
    """Put `prefix`, such as the name of a file or a task, before each message of a UserError in the block."""
    try:
        yield
    except UserError as error:
        if not prefix:
            raise
        raise Mistakes(prefix + message for message in _messages_of(error)).error() from error


class _SeveralErrors(UserError):
    def __init__(self, messages: list[str]) -> None:
        super().__init__(messages)
        self.messages = messages

    def __str__(self) -> str:
        return "\n- ".join([f"The config has {len(self.messages)} mistakes:", *self.messages])


def _messages_of(error: UserError) -> list[str]:
    return error.messages if isinstance(error, _SeveralErrors) else [str(error)]
