"""Runs a program against its problem's tests. Expected values never enter the program's sandbox."""

import contextlib
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

from megarl.config.schema import RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Problem, RewardContext
from megarl.rewards.code.asserts import checker_job, defined_names, is_stub
from megarl.rewards.code.inside.checker import TOLERANCE
from megarl.rewards.code.programs import fenced_blocks, find_program
from megarl.rewards.code.sandbox import MIB, Sandbox, SandboxEnded, SandboxUnavailable
from megarl.rewards.code.suites import Asserts, Cases, read_tests
from megarl.rewards.results import Grade

SANDBOX_FIX = (
    "Install bubblewrap 0.8 or later, on Linux 5.14 or later with user namespaces. See docs/code-rewards.md#setup."
)
_TYPING = "from typing import *"  # LeetCode's signatures use `List` without importing it.
# LeetCode's own judge imports these too, so its solutions leave them out. `math` has a `pow` that takes no modulus.
_LEETCODE_IMPORTS = """
import bisect, collections, functools, heapq, itertools, math, operator, random, re, string, sys
from bisect import *
from collections import *
from functools import *
from heapq import *
from itertools import *
from math import *
del pow
"""
# It tries to start three children, and prints how many it could.
_COUNT_CHILDREN = """
import os, signal
started = 0
try:
    while started < 3:
        if not os.fork():
            signal.pause()
        started += 1
finally:
    print(started, flush=True)
    os._exit(0)
"""


def check_sandbox() -> None:
    """Raise SandboxUnavailable unless a sandbox starts here, and counts its own processes against the limit."""
    if sys.platform != "linux":
        raise SandboxUnavailable("this is not Linux")
    with contextlib.suppress(SandboxEnded, TimeoutError):
        if _passes_inputs(RewardConfig(code_processes=2, code_seconds=60), _COUNT_CHILDREN, [("", "1")]):
            return
    raise SandboxUnavailable("the kernel does not apply a limit on processes to each sandbox")


def prepare() -> None:
    """Ready a reward process for running programs, or raise UserError."""
    try:
        check_sandbox()
    except SandboxUnavailable as error:
        raise UserError(f"reward.name=code needs a sandbox, and none works here: {error}. {SANDBOX_FIX}") from error
    with contextlib.suppress(OSError):  # Sandboxes inherit it, so they die before the trainer if memory runs out.
        Path("/proc/self/oom_score_adj").write_text("1000")


def check_tests(problem: Problem) -> None:
    """Raise ValueError if the problem has no tests that can be run."""
    if isinstance(tests := read_tests(problem), Asserts):
        checker_job(tests, _stub(problem, tests))


def grade(config: RewardConfig, problem: Problem, response: str, context: RewardContext) -> Grade:
    """Return 1 if the response's program passes every test. Raise ValueError if the tests are at fault."""
    tests = read_tests(problem)
    try:
        if isinstance(tests, Asserts):
            passed = _grade_asserts(config, tests, _stub(problem, tests), response, context)
        else:
            passed = _grade_cases(config, tests, response, context)
    except TimeoutError:
        return {"score": 0.0, "code_timeout": 1.0}
    except SandboxEnded:
        return {"score": 0.0, "code_crash": 1.0}
    return {"score": 0.0, "no_answer": 1.0} if passed is None else {"score": float(passed)}


def _stub(problem: Problem, tests: Asserts) -> str:
    """Return the start of the program, if the prompt or a block in it is that, as in HumanEval."""
    texts = [problem.question, *(code for _, code in reversed(fenced_blocks(problem.question)))]
    stub = next((text for text in texts if is_stub(text, tests.entry_point)), "")
    return stub and f"from __future__ import annotations\n{stub}"  # Its signatures may name types that it lacks.


def _preamble(program: str) -> str:
    return _TYPING + _LEETCODE_IMPORTS if "Solution" in defined_names(program) else _TYPING


def _grade_asserts(
    config: RewardConfig, tests: Asserts, stub: str, response: str, context: RewardContext
) -> bool | None:
    job = checker_job(tests, stub)
    if (program := find_program(response, context, frozenset(job["program_names"] + job["imported_names"]))) is None:
        return None
    first_line = next(line for line in program.splitlines() if line.strip())
    continues_stub = stub and first_line.startswith(("  ", "\t"))  # One space is only the tokenizer's.
    sources = [f"{stub}\n{program}"] if continues_stub else [stub, program.lstrip(" ")]
    return _passes_checker(config, [_preamble(program), *sources], job)


def _grade_cases(config: RewardConfig, tests: Cases, response: str, context: RewardContext) -> bool | None:
    wanted = frozenset([tests.function, "Solution"] if tests.function else [])
    if (program := find_program(response, context, wanted)) is None:
        return None
    program = program.lstrip(" ")  # A response to a plain prompt often starts with a space.
    if tests.function:
        job = {"function": tests.function, "cases": tests.pairs}
        return _passes_checker(config, [_preamble(program), program], job)
    if any(len(given.encode(errors="replace")) > config.code_output_mb * MIB for given, _ in tests.pairs):
        raise ValueError("a test's input is larger than a file in the sandbox may be. Raise reward.code_output_mb.")
    return _passes_inputs(config, program, tests.pairs)


def _passes_checker(config: RewardConfig, sources: list[str], job: dict[str, Any]) -> bool:
    """Relay the checker's requests to the program and the replies back, until the checker gives its verdict."""
    with Sandbox("runner", config) as runner, Sandbox("checker", config) as checker:
        checker.start(job | {"limits": _limits(config)})
        runner.start({"reads_input": False, "sources": sources, "limits": _limits(config)})
        deadline = time.monotonic() + config.code_seconds
        while True:
            line = checker.receive(deadline)
            if line.startswith(b"["):  # Requests are lists, and the checker's own messages are objects.
                runner.send(line, deadline)
                checker.send(runner.receive(deadline), deadline)
                continue
            message = json.loads(line)
            if "unusable" in message:
                raise ValueError(message["unusable"])
            if "passed" in message:
                return message["passed"]
            deadline = time.monotonic() + config.code_seconds


def _passes_inputs(config: RewardConfig, program: str, pairs: list[tuple[str, str]]) -> bool:
    with Sandbox("runner", config) as runner:
        runner.start({"reads_input": True, "sources": [program], "limits": _limits(config)})
        for given, expected in pairs:
            deadline = time.monotonic() + config.code_seconds
            runner.send(json.dumps(given).encode(), deadline)
            if not _is_same_output(_read_output(runner.receive(deadline)), expected):
                return False
    return True


def _limits(config: RewardConfig) -> dict[str, int]:
    return {
        "memory_bytes": config.code_memory_mb * MIB,
        "output_bytes": config.code_output_mb * MIB,
        "processes": config.code_processes,
    }


def _read_output(line: bytes) -> str:
    """Return the text in the runner's reply. Anything else means that the program failed, or wrote the line itself."""
    if line.startswith(b'"'):
        with contextlib.suppress(ValueError):
            return json.loads(line)
    raise SandboxEnded


def _is_same_output(output: str, expected: str) -> bool:
    """Compare the words of each line that is not blank."""
    lines, expected_lines = _words_by_line(output), _words_by_line(expected)
    return len(lines) == len(expected_lines) and all(
        len(words) == len(others) and all(map(_is_same_word, words, others))
        for words, others in zip(lines, expected_lines, strict=True)
    )


def _words_by_line(text: str) -> list[list[str]]:
    return [words for line in text.splitlines() if (words := line.split())]


def _is_same_word(word: str, expected: str) -> bool:
    if word != expected and "." in expected:
        with contextlib.suppress(ValueError):
            return math.isclose(float(word), float(expected), rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return word == expected
