"""Prepares asserts for the checker, and decides which of their names the program may supply.

A program that could supply any name would pass `assert set(f(x)) == set(y)` by defining its own `set`.
"""

import ast
import builtins
import re
import sys
import warnings
from typing import Any

from megarl.rewards.code.suites import Asserts

_DEFINITION = re.compile(r"^(?:def|class) +(\w+)", re.MULTILINE)


def checker_job(tests: Asserts, stub: str) -> dict[str, Any]:
    """Return what `inside/checker.py` needs. The `stub` is the prompt's code, whose helper functions tests may use."""
    sources = tests.sources
    tree = _parse("\n".join(sources))
    if "check" in _never_called(tree):
        if not tests.entry_point:
            raise ValueError("the tests define `check`, but the problem has no entry_point to call it with.")
        sources = [*sources, f"check({tests.entry_point})"]
        tree = _parse("\n".join(sources))

    nodes = list(ast.walk(tree))
    free = _names_read(tree) - _names_bound(tree)
    called = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    # These are the program's even if Python or the stub has them too: one of MBPP's problems asks for a `sum`.
    asked_for = set(re.findall(r"^\w+", tests.entry_point or "")) or defined_names(tests.reference)
    unknown = free - asked_for - vars(builtins).keys() - _top_level_names(_parse(stub))
    # MBPP's tests use `math` and `sys` without importing them, since its solutions do.
    modules = (unknown - called) & sys.stdlib_module_names
    return {
        "stub": stub,
        "tests": sources,
        "modules": sorted(modules),
        "program_names": sorted(free & asked_for | unknown - modules),
        "uncalled": [name for name in _never_called(tree) if name.lower().startswith("test") or name.endswith("Test")],
    }


def defined_names(source: str) -> set[str]:
    """Return the functions and classes that a source defines at its top level. It need not be valid Python."""
    return set(_DEFINITION.findall(source))


def is_python(source: str) -> bool:
    try:
        _parse(source)
    except ValueError:
        return False
    return True


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"the problem's tests are not Python: {error}.") from None


def _never_called(tree: ast.Module) -> list[str]:
    """Return the top-level definitions that no code uses, apart from the code under `if __name__ == "__main__"`."""
    run = [node for node in tree.body if not (isinstance(node, ast.If) and "__name__" in _names_read(node.test))]
    used = {name for node in run for name in _names_read(node)}
    definitions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return [node.name for node in definitions if node.name not in used]


def _names_read(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _names_bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.FunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.alias(name=name, asname=alias):
                names.add(alias or name.partition(".")[0])
    return names


def _top_level_names(tree: ast.Module) -> set[str]:
    definitions = (ast.FunctionDef, ast.ClassDef)
    return {
        name for node in tree.body for name in ([node.name] if isinstance(node, definitions) else _names_bound(node))
    }
