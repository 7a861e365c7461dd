"""Reading JSON with clear errors, and writing files and folders that appear whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from megarl.core.errors import UserError


def user_path(name: object) -> Path:
    """A path as a user wrote it. `Path.expanduser` would raise for a `~name` that is no account."""
    return Path(os.path.expanduser(str(name)))  # noqa: PTH111


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries of `folder` that are named for a step, oldest first."""
    numbers = {path.name.removeprefix("step-").removesuffix(suffix): path for path in folder.glob(f"step-*{suffix}")}
    return dict(sorted((int(number), path) for number, path in numbers.items() if number.isdecimal()))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return value


def check_format_version(place: str | Path, version: int, newest: int) -> None:
    """Raise UserError if the file or folder at `place` has a format version above the `newest` that megarl reads."""
    if version > newest:
        raise UserError(f"{place} has format version {version}, and this megarl reads up to {newest}. Upgrade megarl.")


def write_json(path: Path, value: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=2) + "\n")


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_write(path: Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` when the block ends without an error."""
    partial = partial_path(path)
    try:
        # UTF-8 has no form for a lone surrogate, which users' JSON can hold. Its escape is valid JSON again.
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def publish(partial: Path, path: Path) -> None:
    """Flush a finished file or folder to the disk, then give it its name."""
    for entry in [*partial.rglob("*"), partial]:
        _flush(entry)
    partial.replace(path)
    _flush(path.parent)


def remove_folder(path: Path) -> None:
    """Renamed first, so that a kill cannot leave half a folder under its real name."""
    if path.exists():
        shutil.rmtree(path.rename(partial_path(path.with_name(f"{path.name}.old"))))


def explain_write_error(path: Path, error: BaseException) -> str:
    # torch's own writer reports a failed write as an unexpected position in the file.
    is_full = any(sign in str(error) for sign in ("No space left", "quota", "unexpected pos", "File too large"))
    return f"Cannot write {path}: {'the disk or the quota is full. Free some space' if is_full else error}."


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fingerprint(paths: Iterable[Path], sample_bytes: int | None = None) -> str:
    """A digest of the files' contents, or of their sizes and `sample_bytes` from the middle of each."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            if sample_bytes is None:
                digest.update(hashlib.file_digest(file, "sha256").digest())
            else:
                size = path.stat().st_size
                file.seek(max(size - sample_bytes, 0) // 2)
                digest.update(str(size).encode() + file.read(sample_bytes))
    return digest.hexdigest()[:16]


def next_numbered(folder: Path) -> Path:
    """The first of 1, 2, 3 and so on that `folder` does not hold."""
    return next(path for number in count(1) if not (path := folder / str(number)).exists())
