"""File helpers: atomic writes, names for steps, format versions, fingerprints, and JSON with clear errors."""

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
    """Return a path that a user wrote, with `~` expanded. Unlike `Path.expanduser`, it accepts an unknown `~name`."""
    return Path(os.path.expanduser(str(name)))  # noqa: PTH111


def step_name(step: int) -> str:
    """Return the name of a step's file or folder, such as `step-000010`."""
    return f"step-{step:06d}"


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """Return the entries of `folder` that are named for a step, keyed by step and oldest first."""
    numbers = {path.name.removeprefix("step-").removesuffix(suffix): path for path in folder.glob(f"step-*{suffix}")}
    return dict(sorted((int(number), path) for number, path in numbers.items() if number.isdecimal()))


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file. Raise UserError if it is unreadable or holds anything else."""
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
    """Write `value` atomically as indented JSON."""
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=2) + "\n")


def partial_path(path: Path) -> Path:
    """Return the hidden path at which `path` is written until it is complete."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic_write(path: Path) -> Iterator[TextIO]:
    """Yield a text file that replaces `path` only if the block ends without an error."""
    partial = partial_path(path)
    try:
        # UTF-8 has no form for a lone surrogate, which users' JSON can hold. Its escape is valid JSON again.
        with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def publish(partial: Path, path: Path) -> None:
    """Flush a complete file or folder at `partial` to disk, then rename it to `path`."""
    for entry in [*partial.rglob("*"), partial]:
        _flush(entry)
    partial.replace(path)
    _flush(path.parent)


def remove_folder(path: Path) -> None:
    """Remove a folder if it exists. It is renamed first, so that a kill cannot leave part of it under its real name."""
    if path.exists():
        shutil.rmtree(path.rename(partial_path(path.with_name(f"{path.name}.old"))))


def explain_write_error(path: Path, error: BaseException) -> str:
    """Return a message for a failed write, which says so plainly if the disk is full."""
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
    """Return a short hash of the files' contents.

    With `sample_bytes`, only each file's size and that many bytes from its middle are hashed, which is fast for large
    files.
    """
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
    """Return the first of `folder/1`, `folder/2` and so on that does not exist."""
    return next(path for number in count(1) if not (path := folder / str(number)).exists())
