"""Spreading a mini-batch's rows over ranks and micro-batches, from lengths and common prefixes alone."""

import heapq
import math
from collections.abc import Callable

import numpy as np

from megarl.core.records import Floats, Ints, RolloutIndex
from megarl.models.layout import Layout

# Rows stay together only if that saves this share of the smaller side. Apart, they balance better.
_WORTH_KEEPING = 1 / 32
_DEPTH = 8  # Micro-batches for each further stage. A pipeline then idles for a ninth of the time.

Plan = list[list[Ints]]  # For each data-parallel rank, the rows of each of its micro-batches.


class _Sequence:
    """Rows in tree order. A range of them is a subtree, which costs its tokens less those shared within it."""

    def __init__(self, index: RolloutIndex, rows: Ints, units: Ints | None, share: bool, pair_cost: float) -> None:
        """With `units`, each one's rows are kept together and share nothing with another's."""
        units = np.zeros(len(index), np.int64) if units is None else units
        self.rows = rows = rows[np.lexsort([index.tree_position[rows], units[rows]])]
        self.shared = shared = np.zeros(len(rows), np.int64)
        starts = np.flatnonzero(np.diff(units[rows], prepend=-1))
        self.units = [*map(range, starts.tolist(), [*starts[1:].tolist(), len(rows)])]
        if share and len(rows) > 1:
            # Two rows share at least the least that any neighbours between them share.
            neighbours = np.zeros(len(index) + 1, np.int64)
            neighbours[index.tree_position] = index.shared
            shared[1:] = np.minimum.reduceat(neighbours, index.tree_position[rows] + 1)[:-1]
            shared[starts] = 0
        lengths = index.input_length[rows]
        self.tokens = self._measure(lengths, shared)
        # In tokens' worth. A token at depth d also attends to d keys.
        self.work = self._measure(*(depth + pair_cost * depth**2 / 2 for depth in (lengths, shared)))

    @staticmethod
    def _measure(whole: Ints | Floats, shared: Ints | Floats) -> Callable[[range], float]:
        before, first = [0, *np.cumsum(whole - shared).tolist()], shared.tolist()
        return lambda piece: before[piece.stop] - before[piece.start] + first[piece.start]


def plan_microbatches(
    index: RolloutIndex,
    rows: Ints,
    layout: Layout,
    max_tokens: int,
    share: bool,
    units: Ints | None = None,
    pair_cost: float = 0,
) -> Plan:
    """Every rank gets the same number of micro-batches, some perhaps empty, or collectives would hang.

    None exceeds the budget, unless it is no longer than one of its rows. `units` numbers each of the index's
    rows; rows with the same number share a micro-batch, provided that all such sets fit and no rank is left idle.
    `pair_cost` is the arithmetic of one query with one key, over that of a token's matrix products.
    """
    if not len(rows):
        return [[] for _ in range(layout.dp)]
    budget = max_tokens * layout.cp // layout.token_multiple * layout.token_multiple
    sequence = _Sequence(index, rows, units, share, pair_cost)
    pieces = sequence.units
    are_whole = units is not None and len(pieces) >= layout.dp and max(map(sequence.tokens, pieces)) <= budget
    if not are_whole:
        sequence = sequence if units is None else _Sequence(index, rows, None, share, pair_cost)
        pieces = _subtrees(sequence, budget)
    # The interleaved schedule takes micro-batches in rounds of one for each pipeline rank.
    round_size = layout.dp * (layout.pp if layout.vpp > 1 else 1)
    needed = sum(min(sequence.tokens(piece) / max(budget, 1), 1) for piece in pieces)
    # A pipeline idles while it fills and drains. Trees are split to fill it once, and not to shorten that further.
    for_pipeline = max(
        min(layout.pp, math.ceil(len(rows) / layout.dp)), min(_DEPTH * (layout.pp - 1), len(pieces) // layout.dp)
    )
    count = math.ceil(max(needed, layout.dp * for_pipeline) / round_size) * round_size
    pieces = pieces if are_whole else _at_least(pieces, count, sequence)
    # Even work is better than even tokens, unless it takes more micro-batches.
    fillings = (
        _fill(pieces, sequence, weight, budget, count, round_size) for weight in (sequence.work, sequence.tokens)
    )
    return _deal(min(fillings, key=len), sequence, layout.dp)


def _subtrees(sequence: _Sequence, budget: int) -> list[range]:
    """Join neighbours, those that share most first, while they fit. What is left apart repeats its prefix."""
    count = len(sequence.rows)
    stop_of, start_of = {n: n + 1 for n in range(count)}, {n + 1: n for n in range(count)}
    for seam in np.argsort(-sequence.shared, kind="stable").tolist():
        saved = sequence.shared[seam]
        if saved == 0:
            break
        start, stop = start_of[seam], stop_of[seam]
        costs = sequence.tokens(range(start, seam)), sequence.tokens(range(seam, stop))
        if saved >= min(costs) * _WORTH_KEEPING and sum(costs) - saved <= max(budget, *costs):
            del start_of[seam], stop_of[seam]
            stop_of[start], start_of[stop] = stop, start
    return [range(start, stop) for start, stop in stop_of.items()]


def _at_least(pieces: list[range], count: int, sequence: _Sequence) -> list[range]:
    """Halve the largest pieces until there are enough: a repeated prefix is cheaper than an idle rank."""

    def entry(piece: range) -> tuple[bool, float, int, int]:
        return len(piece) == 1, -sequence.work(piece), piece.start, piece.stop

    heap = sorted(map(entry, pieces))
    while len(heap) < count and not heap[0][0]:
        *_, start, stop = heapq.heappop(heap)
        halves = [(range(start, seam), range(seam, stop)) for seam in range(start + 1, stop)]
        for half in min(halves, key=lambda pair: max(map(sequence.work, pair))):
            heapq.heappush(heap, entry(half))
    return [range(start, stop) for *_, start, stop in heap]


def _fill(
    pieces: list[range], sequence: _Sequence, weight: Callable[[range], float], budget: int, count: int, more: int
) -> list[list[range]]:
    """The heaviest piece goes to the lightest bin. When it does not fit there, `more` bins are added."""
    bins: list[list[range]] = [[] for _ in range(count)]
    loads = [(0.0, number, 0.0) for number in range(count)]  # Each one's weight, number and tokens.
    for piece in sorted(pieces, key=lambda piece: (-weight(piece), piece.start)):
        tokens = sequence.tokens(piece)
        if bins[loads[0][1]] and loads[0][2] + tokens > budget:
            for _ in range(more):
                heapq.heappush(loads, (0, len(bins), 0))
                bins.append([])
        load, number, held = loads[0]
        heapq.heapreplace(loads, (load + weight(piece), number, held + tokens))
        bins[number].append(piece)
    return bins


def _deal(bins: list[list[range]], sequence: _Sequence, ranks: int) -> Plan:
    """In each round the least loaded rank gets the heaviest bin."""
    weighed = sorted(((sum(map(sequence.work, pieces)), pieces) for pieces in bins), key=lambda item: -item[0])
    plan: Plan = [[] for _ in range(ranks)]
    loads = np.zeros(ranks)
    for start in range(0, len(weighed), ranks):
        for rank, (work, pieces) in zip(np.argsort(loads, kind="stable"), weighed[start : start + ranks], strict=True):
            loads[rank] += work
            plan[rank].append(np.sort(sequence.rows[[n for piece in pieces for n in piece]]))
    # The lightest go first and last, since a pipeline's other stages wait for those.
    return [batches[::2][::-1] + batches[1::2] for batches in plan]
