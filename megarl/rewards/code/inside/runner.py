"""Runs a response's program: once for each input, or as a module whose functions the tests call."""

import contextlib
import operator
import os
import signal
import site
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, BinaryIO

from .channel import Channel, apply_limits, redirect_streams
from .values import decode, encode

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    "getitem": operator.getitem,
    **{function.__name__: function for function in (getattr, setattr, bool, len, next, isinstance)},
    "list": list,
    "str": str,
}


def main() -> None:
    channel = Channel()
    job = channel.receive()
    site.setquit()  # Programs call `exit`, which Python leaves out when it starts without site-packages.
    if job["reads_input"]:
        _run_for_each_input(channel, job["sources"], job["limits"])
    else:
        apply_limits(**job["limits"])
        _answer_requests(channel, _load("solution", job["sources"]))


def _load(name: str, sources: list[str]) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    for source in sources:
        exec(compile(source, "solution.py", "exec"), vars(module))
    return module


def _run_for_each_input(channel: Channel, sources: list[str], limits: dict[str, int]) -> None:
    """Fork for each input, which is far faster than a new sandbox. Only a child returns, and exits as a script does."""
    apply_limits(**limits | {"processes": limits["processes"] + 1})  # This process is not the program's.
    while True:
        with (
            _memory_file() as source,
            _memory_file() as output,
        ):
            source.write(channel.receive().encode(errors="replace"))
            source.seek(0)
            if not (child := os.fork()):
                os.setpgid(0, 0)
                redirect_streams(os.dup(source.fileno()), os.dup(output.fileno()))
                break
            status = os.waitpid(child, 0)[1]
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)  # What it left running would count against the next input's limit.
            output.seek(0)
            channel.send(None if status else output.read().decode(errors="replace"))
    _load("__main__", sources)


def _memory_file() -> BinaryIO:
    return os.fdopen(os.memfd_create("stream"), "w+b")


def _answer_requests(channel: Channel, module: ModuleType) -> None:
    objects: list[Any] = [module]
    numbers = {id(module): 0}

    def number_of(value: Any) -> int:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        return numbers[id(value)]

    while True:
        operation, *arguments = decode(channel.receive(), objects.__getitem__)
        try:
            result = _OPERATIONS[operation](*arguments)
            reply = {"value": encode(result, number_of)}
            if operation == "call" and result is None:
                reply["arguments"] = encode(arguments[1:], number_of)
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            reply = {"error": kind.__name__, "message": str(error)}
        channel.send(reply)
