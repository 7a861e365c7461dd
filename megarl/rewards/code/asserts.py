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
_STARTS_PYTEST = re.compile(r"\bpytest\.main\([^()]*\)")
_IMPORTS_PYTEST = re.compile(r"^import pytest\s*$", re.MULTILINE)
_IMPORTABLE = sys.stdlib_module_names | {"numpy", "solution"}


def checker_job(tests: Asserts, stub: str) -> dict[str, Any]:
    """Return what `inside/checker.py` needs. The `stub` is the prompt's code, whose helper functions tests may use."""
    sources = _without_pytest(tests.sources)
    tree = _parse("\n".join(sources))
    if "check" in _never_called(tree) and (tests.entry_point or "check" not in _names_read(tree)):
        if not tests.entry_point:
            raise ValueError("the tests define `check`, but the problem has no entry_point to call it with.")
        sources = [*sources, f"check({tests.entry_point})"]
        tree = _parse("\n".join(sources))

    _check_imports([*_parse(stub).body, *tree.body])
    if not any(map(_can_fail_a_test, ast.walk(tree))):
        raise ValueError("the problem's tests assert nothing. Write each as `assert f(x) == y`.")

    nodes = list(ast.walk(tree))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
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
        "imported_names": [name for node in imports if node.module == "solution" for name in _imported_names(node)],
        "uncalled": [name for name in _never_called(tree) if name.lower().startswith("test") or name.endswith("Test")],
    }


def defined_names(source: str) -> set[str]:
    """Return the functions and classes that a source defines at its top level. It need not be valid Python."""
    return set(_DEFINITION.findall(source))


def is_stub(source: str, entry_point: str | None) -> bool:
    """Return whether a source is Python that defines the entry point, and runs no examples of it."""
    try:
        tree = _parse(source)
    except ValueError:
        return False
    others = [node for node in tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return entry_point in defined_names(source) and not any(entry_point in _names_read(node) for node in others)


def _without_pytest(sources: list[str]) -> list[str]:
    """Remove pytest from tests that only have it run them. The sandbox lacks it, and the checker does that job."""
    sources = [_STARTS_PYTEST.sub("0", source) for source in sources]
    uses_pytest = any("pytest." in source for source in sources)
    return sources if uses_pytest else [_IMPORTS_PYTEST.sub("", source) for source in sources]


def _check_imports(statements: list[ast.stmt]) -> None:
    """Raise ValueError for an import that would fail, and so give every program 0."""
    for node in statements:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module or "."] if isinstance(node, ast.ImportFrom) else _imported_names(node)
            if absent := [name for name in modules if name.partition(".")[0] not in _IMPORTABLE]:
                raise ValueError(
                    f"the problem's tests import {absent[0]}, and the sandbox has only the standard library, NumPy "
                    "and the program, as `solution`. Rewrite them, or remove the problem."
                )


def _can_fail_a_test(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return bool(re.search(r"assert|fail|exit", ast.unparse(node.func), re.IGNORECASE))
    return isinstance(node, ast.Assert | ast.Raise)


def _imported_names(node: ast.Import | ast.ImportFrom) -> list[str]:
    return [alias.name for alias in node.names]


def _parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except SyntaxError as error:
        raise ValueError(f"the problem's tests are not Python: {error}.") from None


def _never_called(tree: ast.Module) -> list[str]:
    """Return the top-level definitions that no code uses, apart from the code under `if __name__ == "__main__"`.

    That code is often a runner of the tests' own, which catches a failure and only prints it.
    """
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
