"""The interface of a format of saved rollouts, and finding the format of a path."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from megarl.rollout.saved.records import Parse, SavedRow

type Address = tuple[int, ...]  # Where a row is stored. Sorting rows by it puts them in training order.
type NumberedRecords = tuple[int, list[dict[str, Any]]]  # A group's records, and the place of its first in the step.


class RolloutFormat(Protocol):
    """Writes and reads one step's rows. A module implements this."""

    def write_part(self, path: Path, groups: Iterable[NumberedRecords]) -> list[int]:
        """Write one worker's groups, and return the size of each in the format's own unit."""

    def join_parts(self, folder: Path, groups: Sequence[tuple[Path, int]], path: Path) -> None:
        """Turn the parts in `folder` into the rollout at `path`. `groups` has each group's part and size, in order."""

    def scan(self, path: Path, parse: Parse, share: int, shares: int) -> Iterator[tuple[Address, SavedRow]]:
        """Yield one of `shares` disjoint shares of the rows, without reading the others."""

    def read(self, path: Path, parse: Parse, addresses: Iterable[Address]) -> Iterator[SavedRow]:
        """Yield the rows at these addresses."""


def format_of(path: Path) -> RolloutFormat:
    """Return the format that a path's suffix names. pyarrow is imported only where it is needed."""
    if path.suffix == ".parquet":
        from megarl.rollout.saved import parquet

        return parquet
    from megarl.rollout.saved import jsonl

    return jsonl
