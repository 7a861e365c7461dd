"""Finds the recipes, which are the config files in `conf/` that ship with megarl."""

from pathlib import Path

from megarl.core.errors import UserError, missing_path, nearest

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has copies of conf/ and examples/ inside the package. A checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def recipes() -> dict[str, Path]:
    """Return each recipe's file by its name."""
    return {path.stem: path for path in sorted((SHIPPED / "conf").glob("*.yaml"))}


def find_config(setting: str, given: str | Path, folder: Path = Path()) -> Path:
    """Return the file `given`, relative to `folder`, or else the recipe of that name. Errors name `setting`."""
    path, name = folder / given, str(given)
    if path.is_file() or not name.replace("_", "").isalnum():
        if not path.exists():
            raise missing_path(setting, path)
        return path
    if name not in recipes():
        raise UserError(f"{setting}: {name} is neither a file nor a recipe. Did you mean {nearest(name, recipes())}?")
    return recipes()[name]
