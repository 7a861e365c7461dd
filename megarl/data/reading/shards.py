"""Finds the data files in a folder, or among the matches of a glob."""

import glob
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from megarl.core.errors import UserError

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_NOT_DATA = (".", "_", "~$")  # Hidden files, Spark's markers and Excel's locks.
_SPLITS = {"train": "train", "test": "test", "validation": "validation", "valid": "validation", "val": "validation"}
_SPLITS |= {"dev": "validation", "eval": "eval"}
_WILDCARD = re.compile(r"[*?\[]")


def uncompressed_name(path: Path) -> Path:
    """Return a file's name without a suffix such as `.gz`."""
    return Path(path.stem if path.suffix.lower() in _COMPRESSED else path.name)


def format_suffix(path: Path) -> str:
    """Return the suffix that tells a file's format."""
    return uncompressed_name(path).suffix.lower()


def is_glob(given: str) -> bool:
    """Return whether a path holds a wildcard."""
    return bool(_WILDCARD.search(given))


def folder_files(setting: str, folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the shards in and below a folder, sorted. They must be of one format and one split."""
    files = _data_files(_files_below(folder), suffixes)
    if not files:
        raise UserError(f"{setting}: {folder} holds no file ending in {', '.join(suffixes)}.")
    formats = sorted({format_suffix(file) for file in files})
    if len(formats) > 1:
        raise UserError(
            f"{setting}: {folder} holds files of several formats: {', '.join(formats)}. "
            f"Choose one with a glob, such as '{folder}/**/*{files[0].suffix}'."
        )
    splits = {_splits_named(file.relative_to(folder)): file for file in reversed(files)}
    if len(splits) > 1:
        first, second = sorted(splits.values())[:2]
        raise UserError(
            f"{setting}: {folder} holds several splits, such as {first.relative_to(folder)} and "
            f"{second.relative_to(folder)}. Name the file or the folder of one, or a glob such as '{folder}/train*'."
        )
    return files


def glob_files(setting: str, pattern: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the data files that a pattern matches, and those in the folders that it matches, sorted."""
    matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
    files = [file for match in matches for file in (_files_below(match) if match.is_dir() else [match])]
    if not (files := _data_files(files, suffixes)):
        raise UserError(f"{setting}: {pattern} matches no file ending in {', '.join(suffixes)}.")
    return files


def glob_stem(pattern: Path) -> Path:
    """Return a pattern up to its first wildcard: `data/train` for `data/train-*.parquet`."""
    return Path(_WILDCARD.split(str(pattern))[0].rstrip("-_."))


def _files_below(folder: Path) -> Iterable[Path]:
    # Unlike Path.rglob, this follows links to folders and leaves out hidden ones.
    names = map(Path, glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    return (folder / name for name in names if not any(part.startswith(_NOT_DATA) for part in name.parts))


def _data_files(paths: Iterable[Path], suffixes: Collection[str]) -> list[Path]:
    named = {path for path in paths if path.name not in _METADATA and not path.name.startswith("~$")}
    return sorted(path for path in named if format_suffix(path) in suffixes and not path.is_dir())


def _splits_named(path: Path) -> frozenset[str]:
    return frozenset(_SPLITS[word] for word in re.findall(r"[a-z]+", str(path).lower()) if word in _SPLITS)
