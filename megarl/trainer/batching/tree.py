"""Packing a micro-batch's sequences into a prefix tree, in which each common prefix is stored once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megarl.core.prefixes import sort_by_prefix
from megarl.core.records import Ints


@dataclass(frozen=True)
class Segment:
    """The tokens that one sequence adds to the tree, after the prefix that it shares with earlier ones."""

    start: int  # Its offset in the packed tokens.
    length: int
    path: Ints  # The offsets of all the sequence's tokens, from the root to the segment's end.


@dataclass(frozen=True)
class Tree:
    """Several sequences packed into one, with a record of which tokens each consists of."""

    tokens: Ints  # [packed tokens]
    positions: Ints  # [packed tokens]: each token's position in its own sequence.
    segments: list[Segment]  # One for each leaf, and one for the padding.
    paths: list[Ints]  # For each sequence, the offsets of its tokens.
    size: int  # The number of tokens, without the padding.


def build_tree(
    sequences: Sequence[Ints], share_prefixes: bool, multiple: int = 1, keys: Sequence[Ints] | None = None
) -> Tree:
    """Pack sequences of token ids, and pad the result to a positive multiple of `multiple`.

    Without `share_prefixes`, each sequence is a root of its own, as in ordinary sequence packing. With it,
    sequences share a prefix for as long as their `keys` are equal, which by default are their tokens.
    """
    if share_prefixes:
        order, shared = sort_by_prefix(keys or sequences)
    else:
        order, shared = list(range(len(sequences))), [0] * len(sequences)
    paths: list[Ints] = [np.zeros(0, np.int64)] * len(sequences)
    tokens, segments = [], []
    size, covered, path = 0, 0, np.zeros(0, np.int64)
    waiting: list[int] = []  # Sequences that are prefixes of the next, and so add no segment.
    for n, number in enumerate(order):
        if not waiting:
            covered = shared[n]
        waiting.append(number)
        sequence = sequences[number]
        if share_prefixes and n + 1 < len(order) and shared[n + 1] == len(sequence):
            continue
        length = len(sequence) - covered
        path = np.concatenate([path[:covered], np.arange(size, size + length)])
        tokens.append(sequence[covered:])
        segments.append(Segment(size, length, path))
        size += length
        for prefix in waiting:
            paths[prefix] = path[: len(sequences[prefix])]
        waiting = []
    if padding := -size % multiple if size else multiple:
        tokens.append(np.zeros(padding, np.int64))
        segments.append(Segment(size, padding, np.arange(size, size + padding)))
    positions = [np.arange(len(segment.path) - segment.length, len(segment.path)) for segment in segments]
    return Tree(np.concatenate(tokens).astype(np.int64), np.concatenate(positions), segments, paths, size)
