"""Cutting a prefix tree into the pieces that linear attention runs on.

A piece is a run of tokens with no branch before its last one. It starts from the state in which its parent piece ends,
so the pieces of one depth can run together, in one kernel call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megarl.core.records import Ints
from megarl.models.blocks.gated_delta_net import CHUNK


class Piece(NamedTuple):
    """A run of packed tokens."""

    start: int
    stop: int
    depth: int
    before: Ints  # The offsets of the tokens that precede it on its path, from the root on.


@dataclass(frozen=True)
class Level:
    """The pieces of one depth, which lie end to end."""

    lengths: list[int]
    bounds: Tensor  # [pieces + 1]: fla's `cu_seqlens`.
    chunks: Tensor  # [chunks, 2]: fla's `chunk_indices`, which are each chunk's piece and its number in that.
    parents: Tensor | None  # [pieces]: each one's parent in the level before. The first level has none.


@dataclass(frozen=True)
class PiecePlan:
    """The indices that take a micro-batch's tokens into the order of their pieces' depths, and back."""

    levels: list[Level]
    windows: Tensor  # The tokens of each piece, after the few before it that the convolution sees.
    above_root: Tensor  # The slots of `windows` that lie before a root, and so are zero.
    outputs: Tensor  # [tokens]: each token's slot in the convolution's output.
    order: Tensor  # [tokens]: the tokens of each piece.
    inverse: Tensor  # [tokens]: each token's place in `order`.


def cut_into_pieces(segments: Sequence[tuple[int, Ints]]) -> list[Piece]:
    """Return a tree's pieces by depth. Each segment has tokens, and is given as its first offset and its whole path."""
    tokens = int(segments[-1][1][-1]) + 1
    branches = (int(path[at - 1]) + 1 for start, path in segments if (at := np.searchsorted(path, start)))
    cuts = np.array(sorted({*(start for start, _ in segments), *branches, tokens}))
    pieces: dict[int, Piece] = {}  # By its last token.
    for start, path in segments:
        shared = np.searchsorted(path, start)
        for first, stop in pairwise(cuts[(start <= cuts) & (cuts <= path[-1] + 1)].tolist()):
            before = path[: shared + first - start]
            pieces[stop - 1] = Piece(first, stop, pieces[before[-1]].depth + 1 if len(before) else 0, before)
    return sorted(pieces.values(), key=lambda piece: piece.depth)


def plan_pieces(pieces: Sequence[Piece], gathered_at: Ints, window: int, upload: Callable[[Ints], Tensor]) -> PiecePlan:
    """Return the plan for a convolution over `window` tokens.

    `gathered_at` is each packed token's place once all context-parallel ranks' tokens are joined in rank order.
    """
    levels, number_by_last = [], dict[int, int]()
    for depth, group in groupby(pieces, lambda piece: piece.depth):
        level = list(group)
        lengths = [piece.stop - piece.start for piece in level]
        parents = upload(np.array([number_by_last[piece.before[-1]] for piece in level])) if depth else None
        chunks = [(number, at // CHUNK) for number, length in enumerate(lengths) for at in range(0, length, CHUNK)]
        levels.append(Level(lengths, upload(np.cumsum([0, *lengths])), upload(np.array(chunks)), parents))
        number_by_last = {piece.stop - 1: number for number, piece in enumerate(level)}

    tokens = [np.arange(piece.start, piece.stop) for piece in pieces]
    history = [np.r_[[-1] * window, piece.before[-window:]][-window:][1:] for piece in pieces]
    windows = np.concatenate([part for pair in zip(history, tokens, strict=True) for part in pair])
    skipped = np.repeat(np.arange(len(pieces)) * (window - 1), list(map(len, tokens)))
    order = gathered_at[np.concatenate(tokens)]
    arrays = gathered_at[windows], np.flatnonzero(windows < 0), np.arange(len(order)) + skipped, order, order.argsort()
    return PiecePlan(levels, *map(upload, arrays))
