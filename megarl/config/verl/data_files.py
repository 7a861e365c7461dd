"""Looks into a script's parquet files, where they are on this machine, for what its overrides do not say."""

from pathlib import Path


def as_list(value: str | list[str] | None) -> list[str]:
    """Return the value of a key that takes one name or several."""
    return [value] if isinstance(value, str) else [*map(str, value or [])]


def has_column(files: list[str], column: str) -> bool | None:
    """Return whether any of the files has a column, or None if one of them cannot be read."""
    import pyarrow
    from pyarrow import parquet

    try:
        return any(column in parquet.read_schema(Path(file).expanduser()).names for file in files)
    except (OSError, RuntimeError, pyarrow.ArrowException):
        return None


def data_sources(files: list[str]) -> set[str] | None:
    """Return the values of the files' `data_source` column, or None if one of them cannot be read."""
    import pyarrow
    from pyarrow import parquet

    try:
        tables = [parquet.read_table(Path(file).expanduser(), columns=["data_source"]) for file in files]
    except (OSError, RuntimeError, pyarrow.ArrowException):
        return None
    return {str(source) for table in tables for source in table["data_source"].unique().to_pylist()}
