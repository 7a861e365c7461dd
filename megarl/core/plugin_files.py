"""Importing a user's Python file exactly once, under a module name that other processes can import too.

A child process that multiprocessing spawns imports a function's module by name. A file keeps its own name if `import`
finds it under that name. Otherwise, as for `math.py` or a second `reward.py`, it becomes a submodule of this module,
with its path encoded in its name.
"""

import ast
import importlib.util
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from urllib.parse import quote, unquote

__path__: list[str] = []  # Only a package can have submodules.
_modules: dict[Path, ModuleType] = {}


def load(path: Path) -> ModuleType:
    """Return the module of the file at the resolved `path`, executing the file if it has not been imported yet."""
    if path in _modules:
        return _modules[path]
    if path.suffix not in (".py", ".pyc"):
        raise ImportError("it is not a Python file")
    if path.suffix == ".py" and str(path.parent) not in sys.path and _imports_own_name(path):
        sys.path.append(str(path.parent))  # verl's math_verify.py must not hide the library that it imports.
    search_first(path.parent, Path.cwd())  # Users' files import their neighbours relative to either.
    name = path.stem if _is_found_by_own_name(path) else _name_from_path(path)
    _modules[path] = sys.modules.get(name) or _execute(name, path)
    return _modules[path]


def unique(module: ModuleType) -> ModuleType:
    """Return the one module kept for the file of `module`, so that a name and a path load the same object."""
    file = getattr(module, "__file__", None)
    return _modules.setdefault(Path(file).resolve(), module) if file else module


def search_first(*folders: Path) -> None:
    """Put the folders at the start of the import path, unless they are on it."""
    sys.path[:0] = [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]


def _imports_own_name(path: Path) -> bool:
    """Return whether the file imports a module with the file's own name, which is then meant to be a library."""
    imported = []
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported.append(node.module)
    return any(name.partition(".")[0] == path.stem for name in imported)


def _is_found_by_own_name(path: Path) -> bool:
    """Return whether importing the file's stem would import this very file."""
    # Under its own name, `__init__.py` would be no package, and its relative imports would fail.
    if "." in path.stem or path.stem in ("__main__", "__init__"):
        return False
    importlib.invalidate_caches()  # The file may be newer than the last look at its folder.
    spec = importlib.util.find_spec(path.stem)
    return bool(spec and spec.has_location and Path(str(spec.origin)).resolve() == path)


def _name_from_path(path: Path) -> str:
    return f"{__name__}.{quote(str(path)).replace('.', '%2E')}"


def _execute(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class _FinderByPath(MetaPathFinder):
    """An import hook that finds a user's file from the module name that `_name_from_path` gave it."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, spelled_path = fullname.rpartition(".")
        return importlib.util.spec_from_file_location(fullname, unquote(spelled_path)) if package == __name__ else None


sys.meta_path.append(_FinderByPath())
