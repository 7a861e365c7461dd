"""The manifest, megarl.json, which gives a Megatron-format folder's version and lists its files. Imports no torch.

Version 1 records each file's size. Version 2 adds a CRC-32 of each file and of the run's state, and the step's metrics.
Version 3 has the same manifest, for shards that hold every replica's slices and no second copy of float32 weights.
Version 4 is written only by a LoRA run. It holds adapters in place of the weights, and names their base model.
Version 5 is written by a run that samples. It is version 3 or 4, with each task's state and its problems' pass rates.
"""

import json
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from megarl.checkpoint.adapter_folder import ADAPTER_CONFIG
from megarl.core.errors import UserError
from megarl.core.files import read_json_object, write_json
from megarl.core.version import __version__

MANIFEST = "megarl.json"
FORMAT_VERSION = 5
READING_THREADS = min(os.cpu_count() or 1, 16)
_BLOCK_BYTES = 1 << 22
_GENERATED_JSON = ("metadata.json", "tokenizer.json", "vocab.json")
_REMEDY = "Copy the checkpoint again, or use another."


class DamagedCheckpoint(UserError):
    """A file of a Megatron-format folder is missing, truncated or corrupt."""


def file_checksums(folder: Path, paths: Iterable[Path]) -> dict[str, int]:
    """Return the CRC-32 of each file, by its path relative to `folder`."""
    paths = list(paths)
    with ThreadPoolExecutor(READING_THREADS) as threads:
        return {str(path.relative_to(folder)): crc for path, crc in zip(paths, threads.map(_crc, paths), strict=True)}


def write_manifest(folder: Path, run: dict[str, Any] | None, checksums: dict[str, int] | None = None) -> None:
    """Write the manifest. Call this last, since a manifest marks the folder as complete.

    `run` is the training state, or None for a converted model. Files in `checksums` are not read again.
    """
    known = checksums or {}
    # Other machines wrote the known files, so a listing alone could leave them out without an error.
    files = {path for path in folder.rglob("*") if path.is_file()} | {folder / name for name in known}
    paths = {str(path.relative_to(folder)): path for path in sorted(files)}
    known = known | file_checksums(folder, (path for name, path in paths.items() if name not in known))
    content = {
        "format_version": _oldest_version_for(run, paths),
        "written_by": __version__,
        "run": run,
        "files": {name: path.stat().st_size for name, path in paths.items()},
        "crc32": {name: known[name] for name in paths},
        "run_crc32": _run_crc(run),
    }
    write_json(folder / MANIFEST, content)


def record_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    """Add to the metrics in a checkpoint's manifest. A version 1 manifest has no metrics, and is left unchanged."""
    content = _read_content(folder)
    if content["format_version"] > 1 and not metrics.items() <= content["run"]["metrics"].items():
        content["run"]["metrics"] |= metrics
        write_json(folder / MANIFEST, content | {"run_crc32": _run_crc(content["run"])})


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """Check the files' sizes, and return the training state, or None for a converted model. No tensor is read."""
    content = _read_content(folder)
    for name, size in content["files"].items():
        path = folder / name
        if not path.is_file():
            raise DamagedCheckpoint(f"{path} is missing. {_REMEDY}")
        # People edit a chat template or a generation config on purpose; tensors are never edited.
        if path.suffix == ".json":
            if path.stat().st_size != size:
                _read_json(path)
        elif path.suffix != ".jinja" and path.stat().st_size != size:
            raise DamagedCheckpoint(
                f"{path} is truncated or changed: it has {path.stat().st_size} bytes and was written with "
                f"{size}. {_REMEDY}"
            )
    return content.get("run")


def verify_contents(folder: Path) -> list[str]:
    """Read every file, and raise DamagedCheckpoint if one is corrupt. Return the text files edited since the save."""
    read_manifest(folder)
    content = _read_content(folder)
    sizes, edited = content["files"], []
    try:
        if content["format_version"] == 1:
            from megarl.checkpoint.shard_check import verify_shards

            for name in sizes:
                if name.endswith(".json"):
                    _read_json(folder / name)
                elif Path(name).name == ".metadata":
                    verify_shards((folder / name).parent)
            return []
        for name, crc in file_checksums(folder, (folder / name for name in sizes)).items():
            if crc != content["crc32"].get(name):
                _check_was_edited(folder / name, sizes[name])
                edited.append(name)
    except OSError as error:
        raise DamagedCheckpoint(f"{folder} cannot be read: {error}. {_REMEDY}") from error
    return edited


def corrupt_file(path: Path, evidence: str) -> DamagedCheckpoint:
    """Return the error for a corrupt file. `evidence` says how that was found."""
    return DamagedCheckpoint(f"{path} is corrupt: {evidence}. {_REMEDY}")


def _oldest_version_for(run: dict[str, Any] | None, files: Iterable[str]) -> int:
    if run and "tasks" in run.get("state", ()):
        return 5
    return 4 if ADAPTER_CONFIG in files else 3


def _check_was_edited(path: Path, size: int) -> None:
    """Raise unless a file whose checksum has changed is text that a user may have edited."""
    is_editable = path.suffix in (".json", ".jinja") and (
        path.name not in _GENERATED_JSON or path.stat().st_size != size
    )
    if not is_editable or b"\0" in path.read_bytes():
        raise corrupt_file(path, "its checksum is not the one that it was written with")
    if path.suffix == ".json":
        _read_json(path)


def _read_content(folder: Path) -> dict[str, Any]:
    content = _read_json(folder / MANIFEST)
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this megarl reads up to {FORMAT_VERSION}. Upgrade megarl."
        )
    if version not in (1, 2, 3, 4, 5) or not isinstance(content.get("files"), dict):
        raise DamagedCheckpoint(f"{folder / MANIFEST} lacks its format version or its list of files.")
    if version > 1 and ("crc32" not in content or content.get("run_crc32") != _run_crc(content.get("run"))):
        raise corrupt_file(folder / MANIFEST, "its checksum is not the one that it was written with")
    return content


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return read_json_object(path)
    except UserError as error:
        raise DamagedCheckpoint(str(error)) from error


def _run_crc(run: object) -> int:
    # The round trip turns a mapping's keys into strings, as in the file. Reformatting the file keeps the checksum.
    return zlib.crc32(json.dumps(json.loads(json.dumps(run)), sort_keys=True).encode())


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return crc
