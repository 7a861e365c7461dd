"""Loading a user's plug-in, which a setting names as `file.py:name` or `package.module:name`.

Each function takes the name of that `setting`, for its error messages.
"""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.core import plugin_files
from megarl.core.errors import UserError, missing_path, nearest
from megarl.core.files import user_path


def check_location(setting: str, location: str) -> None:
    """Raise UserError if `location` names a file that does not exist. The user's code is not run."""
    if _is_file(location) and not user_path(location).is_file():
        raise missing_path(setting, location)


def split_reference(setting: str, reference: str) -> tuple[str, str]:
    """Split `location:name` into its two parts."""
    location, _, name = reference.rpartition(":")
    if not location or not name.isidentifier():
        raise UserError(f"{setting} must be a built-in name, file.py:name or package.module:name, not {reference!r}.")
    return location, name


def load_plugin(setting: str, reference: str) -> Any:
    """Return the function or class that `reference` names."""
    location, name = split_reference(setting, reference)
    return find_callable(setting, load_module(setting, location), name)


def load_module(setting: str, location: str) -> ModuleType:
    """Import a file or a dotted module name. A file runs once per process, so that its plug-ins share its state."""
    check_location(setting, location)
    path = user_path(location).resolve()
    try:
        if _is_file(location):
            return plugin_files.load(path)
        if not location.startswith("megarl."):
            plugin_files.search_first(Path.cwd())
        return plugin_files.unique(importlib.import_module(location))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Such as SystemExit, from a script that reads its command line.
        raise UserError(f"{setting}: {location} fails to load: {type(error).__name__}: {error}") from error


def find_callable(setting: str, module: ModuleType, name: str) -> Any:
    """Return the module's function or class `name`, or raise a UserError that suggests a similar name."""
    if not callable(found := getattr(module, name, None)):
        names = [name for name, value in vars(module).items() if callable(value)]
        hint = f" Did you mean {nearest(name, names)}?" if names else ""
        raise UserError(f"{setting}: {module.__file__} has no function or class {name}.{hint}")
    return found


def _is_file(location: str) -> bool:
    return location.endswith(".py") or "/" in location
