"""The tests' view of a program that runs in another sandbox."""

import builtins
from collections import deque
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
            # A function that returns nothing works in place. Any other could rewrite what its result is compared with.
            if operation == "call" and reply["value"] is None:
                _copy_into(list(arguments[1:]), decode(reply["arguments"], self._object_of))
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

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, Remote) and self._remote_program.ask("isinstance", instance, self)

    def __len__(self) -> int:
        return self._remote_program.ask("len", self)

    def __bool__(self) -> bool:
        return self._remote_program.ask("bool", self)

    def __str__(self) -> str:
        return self._remote_program.ask("str", self)


def _copy_into(original: Any, changed: Any) -> Any:
    """Give the test's own container the changed contents and return it, or else return the changed value."""
    if type(original) is not type(changed):
        return changed
    if isinstance(original, tuple):
        return (*map(_copy_into, original, changed), *changed[len(original) :])
    if isinstance(original, list):
        # A row that appears twice is one list in the test and two in the program, so only distinct rows are reused.
        reused = original if len({*map(id, original)}) == len(original) else []
        original[:] = [*map(_copy_into, reused, changed), *changed[len(reused) :]]
    elif isinstance(original, dict):
        items = {key: _copy_into(original.get(key), item) for key, item in changed.items()}
        original.clear()
        original.update(items)
    elif isinstance(original, set):
        original.clear()
        original.update(changed)
    elif isinstance(original, deque | bytearray):
        original.clear()
        original.extend(changed)
    else:
        return changed
    return original


def _number_of(value: Any) -> int:
    if not isinstance(value, Remote):
        raise UnusableTest(f"a test passes the program a {type(value).__name__}, which is not plain data")
    return value._remote_number
