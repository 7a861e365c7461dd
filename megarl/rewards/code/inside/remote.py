"""The tests' view of a program that runs in another sandbox."""

import builtins
from collections.abc import Iterator
from typing import Any

from .channel import Channel
from .values import decode, encode


class UnusableTest(BaseException):
    """A test can check no program from another process. It is no Exception, so that the test does not catch it."""


class Program:
    """Sends operations to the program's process, and rebuilds their results and errors."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._objects: dict[int, Remote] = {}
        self.module = self._object_of(0)
        self.was_called = False

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.was_called |= operation == "call"
        self._channel.send(encode([operation, *arguments], _number_of))
        reply = self._channel.receive()
        if "value" in reply:
            return decode(reply["value"], self._object_of)
        kind: Any = getattr(builtins, reply["error"], None)
        is_error = isinstance(kind, type) and issubclass(kind, Exception)
        # From a call, StopIteration would end a test's `all(map(...))` as if every case had passed.
        if not is_error or (kind is StopIteration and operation != "next"):
            kind = RuntimeError
        raise kind(reply["message"])

    def _object_of(self, number: int) -> "Remote":
        return self._objects.setdefault(number, Remote(self, number))


class Remote:
    """Stands for a function or another object of the program. It equals only itself, whatever the program says."""

    def __init__(self, program: Program, number: int) -> None:
        vars(self).update(_remote_program=program, _remote_number=number)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._remote_program.ask("call", self, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Libraries look for such hooks, and would let the program steer a comparison.
            raise AttributeError(name)
        return self._remote_program.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._remote_program.ask("setattr", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._remote_program.ask("getitem", self, key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._remote_program.ask("list", self))

    def __next__(self) -> Any:
        return self._remote_program.ask("next", self)

    def __len__(self) -> int:
        return self._remote_program.ask("len", self)

    def __bool__(self) -> bool:
        return self._remote_program.ask("bool", self)

    def __str__(self) -> str:
        return self._remote_program.ask("str", self)


def _number_of(value: Any) -> int:
    if not isinstance(value, Remote):
        raise UnusableTest(f"a test passes the program a {type(value).__name__}, which is not plain data")
    return value._remote_number
