"""Runs tests that call a program's functions. The program is in another sandbox, so it cannot read or stop them."""

import contextlib
import importlib
import json
import math
import sys
from types import FunctionType, ModuleType
from typing import Any

from .channel import Channel, apply_limits
from .remote import Program, UnusableTest

TOLERANCE = 1e-6  # Relative or absolute, for an expected number that is not whole.


def main() -> None:
    channel = Channel()
    job = channel.receive()
    apply_limits(**job["limits"])
    program = Program(channel)
    try:
        if "function" in job:
            _check_calls(channel, program, job["function"], job["cases"])
        else:
            _run_asserts(channel, program, job)
        if not program.was_called:
            raise UnusableTest("the tests pass without calling the program")
    except UnusableTest as error:
        channel.send({"unusable": str(error)})
    except BaseException:
        channel.send({"passed": False})
    else:
        channel.send({"passed": True})


def _run_asserts(channel: Channel, program: Program, job: dict[str, Any]) -> None:
    namespace: dict[str, Any] = {"__name__": "tests"}
    exec(job["stub"], namespace)
    namespace |= {name: importlib.import_module(name) for name in job["modules"]}
    for name in job["program_names"]:
        namespace.pop(name, None)
        with contextlib.suppress(AttributeError):  # The test that needs it fails with a NameError.
            namespace[name] = getattr(program.module, name)
    solution = sys.modules["solution"] = ModuleType("solution")  # Some tests import from it.
    vars(solution)["__getattr__"] = program.module.__getattr__
    for test in job["tests"]:
        channel.send({"next_test": True})
        exec(test, namespace)
    for name in job["uncalled"]:
        channel.send({"next_test": True})
        _run_definition(namespace[name])


def _run_definition(test: Any) -> None:
    """Run a test function or a test class, as pytest would."""
    if isinstance(test, FunctionType):
        if test.__code__.co_argcount > len(test.__defaults__ or ()):
            raise UnusableTest(f"the test {test.__name__} takes arguments, as with pytest's fixtures")
        test()
        return
    import unittest

    if issubclass(test, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(test).debug()
    else:
        for name in dir(test):
            if name.startswith("test"):
                getattr(test(), name)()


def _check_calls(channel: Channel, program: Program, name: str, cases: list[tuple[list[Any], Any]]) -> None:
    for arguments, expected in cases:
        channel.send({"next_test": True})
        owner = program.module if hasattr(program.module, name) else program.module.Solution()
        result = json.loads(json.dumps(getattr(owner, name)(*arguments)))  # The expected value went through JSON too.
        assert _is_same(result, expected) or _is_same([result], expected)  # APPS often wraps it in a list.


def _is_same(result: Any, expected: Any) -> bool:
    if isinstance(result, list) and isinstance(expected, list):
        return len(result) == len(expected) and all(map(_is_same, result, expected))
    if isinstance(result, int | float) and isinstance(expected, float):
        return math.isclose(result, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return result == expected
