"""Reads a problem's tests from the layouts of the published data sets."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from megarl.core.records import Problem
from megarl.data.fields import field_name, is_blank

_SETUP_FIELDS = ("test_imports", "test_setup_code")
TEST_FIELDS = (
    "test_list", "test", "tests", "test_cases", "unit_tests", "input_output",
    "public_tests", "private_tests", "generated_tests",
)  # fmt: skip
_CODE_KEYS = ("assert_case", "functional")  # Where verl's data sets keep asserts.


@dataclass(frozen=True)
class Asserts:
    """Tests in Python that use the program's functions, as in MBPP and HumanEval."""

    sources: list[str]
    entry_point: str | None  # What a `check(candidate)` among them is called with.
    reference: str  # The row's own solution. It is not run, and only shows which names a program is to define.


@dataclass(frozen=True)
class Cases:
    """Inputs and their expected outputs, as in APPS, TACO and CodeContests."""

    pairs: list[tuple[Any, Any]]
    function: str | None  # With a function, they are its arguments and its result. Otherwise they are text.


def read_tests(problem: Problem) -> Asserts | Cases:
    """Return the tests in the problem's columns, or else in its gold answer. Raise ValueError if it has none."""
    columns = {field_name(name): value for name, value in (problem.extra_info or {}).items() if not is_blank(value)}
    found = _Found(columns)
    for name in TEST_FIELDS:
        found.add(columns.get(name))
    if not found.sources and not found.pairs:
        found.add(problem.answer if problem.raw_answer is None else problem.raw_answer)
        if not any("assert" in source for source in found.sources):  # It is an ordinary answer.
            found.sources = []
    if found.sources and found.pairs:
        raise ValueError("the problem has both asserts and inputs with outputs. Remove one kind.")
    if found.sources:
        setup = _Found({})
        setup.add([columns.get(name) for name in _SETUP_FIELDS])
        reference = problem.solution or columns.get("code")
        return Asserts(setup.sources + found.sources, found.function, reference if isinstance(reference, str) else "")
    if not found.pairs:
        raise ValueError(f"the problem has no tests. Put them in its answer, or in one of {', '.join(TEST_FIELDS)}.")
    if found.function:
        return Cases([_call(*pair) for pair in found.pairs], found.function)
    return Cases([(_as_text(given), _as_text(expected)) for given, expected in found.pairs], None)


class _Found:
    """Collects tests from values of any of the layouts."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.sources: list[str] = []
        self.pairs: list[tuple[Any, Any]] = []
        self.function: str | None = columns.get("fn_name") or columns.get("entry_point")
        if isinstance(metadata := _parsed(columns.get("metadata")), dict):  # LiveCodeBench names it there.
            self.function = self.function or metadata.get("func_name")

    def add(self, value: Any) -> None:
        value = _parsed(value)
        if isinstance(value, str) and value.strip():
            self.sources.append(value)
        elif isinstance(value, list):
            for item in value:
                self.add(item)
        elif isinstance(value, dict):
            self._add_mapping(value)

    def _add_mapping(self, value: dict[str, Any]) -> None:
        self.function = value.get("fn_name") or value.get("entry_point") or self.function
        if sources := [value[key] for key in (*_CODE_KEYS, *TEST_FIELDS) if value.get(key)]:
            self.add(sources)
            return
        if value.get("testtype") == "functional" and not self.function:
            raise ValueError("a test calls a function, but the problem does not name it. Add a column fn_name.")
        given, expected = value.get("inputs", value.get("input")), value.get("outputs", value.get("output"))
        if isinstance(given, list) and isinstance(expected, list) and ("inputs" in value or not self.function):
            if len(given) != len(expected):
                raise ValueError(f"the problem's tests have {len(given)} inputs and {len(expected)} outputs.")
            self.pairs += zip(given, expected, strict=True)
        elif given is not None and expected is not None:
            self.pairs.append((given, expected))


def _parsed(value: Any) -> Any:
    """Return the list or mapping that a JSON text holds, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(json.JSONDecodeError):
            return json.loads(value)
    return value


def _call(given: Any, expected: Any) -> tuple[list[Any], Any]:
    """Return a call's arguments and result. Some data sets write each of them as a line of JSON."""
    if isinstance(given, list):
        return given, expected
    try:
        arguments = [*map(json.loads, str(given).splitlines())]
        return arguments, json.loads(expected) if isinstance(expected, str) else expected
    except json.JSONDecodeError:
        raise ValueError(f"a function's input must be a list of arguments or lines of JSON, not {given!r}.") from None


def _as_text(value: Any) -> str:
    """Return an input or an output as text. APPS has some as lists of lines."""
    return "".join(f"{line}\n" for line in value) if isinstance(value, list) else str(value)
