"""Runs tests that call a program's functions. The program is in another sandbox, so it cannot read or stop them."""

import contextlib
import importlib
import json
import math
import sys
from collections import deque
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
    namespace: dict[str, Any] = {"__name__": "stub"}
    exec(job["stub"], namespace)
    namespace["__name__"] = "__main__"
    namespace |= {name: importlib.import_module(name) for name in job["modules"]}
    for name in job["program_names"]:
        namespace.pop(name, None)
        with contextlib.suppress(AttributeError):  # The test that needs it fails with a NameError.
            namespace[name] = getattr(program.module, name)
    solution = sys.modules["solution"] = ModuleType("solution")  # Some tests import from it.
    vars(solution)["__getattr__"] = program.module.__getattr__
    if any("unittest" in test for test in job["tests"]):
        vars(importlib.import_module("unittest"))["main"] = lambda *args, **kwargs: None  # Its classes are run below.
    for test in job["tests"]:
        channel.send({"next_test": True})
        try:
            exec(test, namespace)
        except SystemExit as end:  # It is the tests' own, since a program's exit ends only its sandbox.
            if end.code:
                raise
    for name, value in list(namespace.items()):
        # unittest's runners return a failure and do not raise it, so a class is run here even if the tests ran it.
        if name in job["uncalled"] or _is_unittest_class(value):
            channel.send({"next_test": True})
            _run_definition(value)


def _is_unittest_class(value: Any) -> bool:
    unittest = sys.modules.get("unittest")  # It is slow to import, and most tests do not.
    is_own_class = isinstance(value, type) and value.__module__ == "__main__"
    return is_own_class and unittest is not None and issubclass(value, unittest.TestCase)


def _run_definition(test: Any) -> None:
    """Run a test function or a test class, as pytest would."""
    if isinstance(test, FunctionType):
        if test.__code__.co_argcount > len(test.__defaults__ or ()):
            raise UnusableTest(f"the test {test.__name__} takes arguments, as with pytest's fixtures")
        test()
    elif _is_unittest_class(test):
        sys.modules["unittest"].defaultTestLoader.loadTestsFromTestCase(test).debug()
    else:
        for name in dir(test):
            if name.startswith("test"):
                _run_method(test(), name)


def _run_method(instance: Any, name: str) -> None:
    method = getattr(instance, name)
    if setup := getattr(instance, "setup_method", None):
        setup(*[method][: setup.__code__.co_argcount - 1])  # pytest passes the method only if it is asked for.
    method()


def _check_calls(channel: Channel, program: Program, name: str, cases: list[tuple[list[Any], Any]]) -> None:
    # APPS often wraps every result in a list. If only some are lists of one, those are the results themselves.
    may_be_wrapped = all(isinstance(expected, list) and len(expected) == 1 for _, expected in cases)
    is_method = hasattr(getattr(program.module, "Solution", None), name)
    for arguments, expected in cases:
        channel.send({"next_test": True})
        result = getattr(program.module.Solution() if is_method else program.module, name)(*arguments)
        result = json.loads(json.dumps(result, default=_as_list))  # The expected value went through JSON too.
        assert _is_same(result, expected) or (may_be_wrapped and _is_same([result], expected))


def _as_list(value: Any) -> Any:
    """Return a NumPy array or a deque as a list. A set has no order to compare, and raises TypeError."""
    if isinstance(value, deque):
        return list(value)
    if type(value).__name__ == "ndarray":
        return value.tolist()
    raise TypeError(value)


def _is_same(result: Any, expected: Any) -> bool:
    if isinstance(result, list) and isinstance(expected, list):
        return len(result) == len(expected) and all(map(_is_same, result, expected))
    if isinstance(result, int | float) and isinstance(expected, float):
        return math.isclose(result, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return result == expected
