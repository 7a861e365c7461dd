"""megarl.json, which marks a Megatron-format folder, versions it and lists its files. Imports no torch."""

from pathlib import Path
from typing import Any

from megarl import __version__
from megarl.errors import UserError
from megarl.files import read_json_object, write_json

MANIFEST = "megarl.json"
FORMAT_VERSION = 1


class DamagedCheckpoint(UserError):
    """A file of a Megatron-format folder is missing or cut short."""


def write_manifest(folder: Path, run: dict[str, Any] | None) -> None:
    """The last file to be written: it vouches for all the others."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {str(path.relative_to(folder)): path.stat().st_size for path in paths}
    content = {"format_version": FORMAT_VERSION, "written_by": __version__, "run": run, "files": files}
    write_json(folder / MANIFEST, content)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """The state of training, which a converted folder lacks. Raises unless the folder is whole and readable."""
    content = _read_json(folder / MANIFEST)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this megarl reads up to {FORMAT_VERSION}. Upgrade megarl."
        )
    if version != FORMAT_VERSION or not isinstance(content.get("files"), dict):
        raise DamagedCheckpoint(f"{folder / MANIFEST} lacks its format version or its list of files.")
    for name, size in content["files"].items():
        path = folder / name
        if not path.is_file():
            raise DamagedCheckpoint(f"{path} is missing. Copy the checkpoint again, or use another.")
        # People edit a chat template or a generation config on purpose; tensors are never edited.
        if path.suffix == ".json":
            if path.stat().st_size != size:
                _read_json(path)
        elif path.suffix != ".jinja" and path.stat().st_size != size:
            raise DamagedCheckpoint(
                f"{path} is truncated or changed: it has {path.stat().st_size} bytes and was written with "
                f"{size}. Copy the checkpoint again, or use another."
            )
    return content.get("run")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return read_json_object(path)
    except UserError as error:
        raise DamagedCheckpoint(str(error)) from error
