"""Common prefixes of token sequences, from which the trainer builds its prefix trees."""

from collections.abc import Sequence

import numpy as np

from megarl.core.records import Ints


def common_prefix(first: Ints, second: Ints) -> int:
    """Return how many leading tokens two sequences have in common."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def sort_by_prefix(sequences: Sequence[Ints]) -> tuple[list[int], list[int]]:
    """Return the sequences' indices in lexicographic order, and the prefix length each shares with the one before."""
    # Big-endian bytes compare as the ids do, and far faster than lists.
    order = sorted(range(len(sequences)), key=lambda i: np.asarray(sequences[i], ">u8").tobytes())
    shared = [common_prefix(sequences[order[n - 1]], sequences[i]) if n else 0 for n, i in enumerate(order)]
    return order, shared
