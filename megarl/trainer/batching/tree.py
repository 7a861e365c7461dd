"""The prefix tree of one micro-batch, built from token ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megarl.core.prefixes import sort_by_prefix
from megarl.core.records import Ints


@dataclass(frozen=True)
class Segment:
    """Tokens that no earlier row covers. They end `path`, which leads to them from the root."""

    start: int
    length: int
    path: Ints


@dataclass(frozen=True)
class Tree:
    tokens: Ints
    positions: Ints
    segments: list[Segment]  # One for each leaf, and one for the padding.
    paths: list[Ints]  # For each sequence, where its tokens are.
    size: int  # Tokens without the padding.


def build_tree(sequences: Sequence[Ints], share: bool, multiple: int = 1) -> Tree:
    """Pack sequences, padded to a positive multiple of `multiple`. Unshared, each is a root of its own."""
    order, shared = sort_by_prefix(sequences) if share else (list(range(len(sequences))), [0] * len(sequences))
    paths: list[Ints] = [np.zeros(0, np.int64)] * len(sequences)
    tokens, segments = [], []
    size, covered, path = 0, 0, np.zeros(0, np.int64)
    waiting: list[int] = []  # Sequences that are prefixes of the next, and so add no segment.
    for n, number in enumerate(order):
        if not waiting:
            covered = shared[n]
        waiting.append(number)
        sequence = sequences[number]
        if share and n + 1 < len(order) and shared[n + 1] == len(sequence):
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
