"""Assigning a mini-batch's rows to ranks and micro-batches, from their lengths and common prefixes alone.

Rows are sorted so that those with a common prefix are neighbours. That order is cut into pieces, each a subtree that
fits the token budget. The pieces are packed into bins of even cost, and each bin becomes one rank's micro-batch.
"""

import heapq
import math
from collections.abc import Callable

import numpy as np

from megarl.core.records import Floats, Ints, RolloutIndex
from megarl.models.layout import Layout

# Two pieces are joined only if that saves this fraction of the smaller one, since separate pieces balance better.
_MIN_SAVING = 1 / 32
_LARGE_SAVING = 1 / 8  # It outweighs what a CPU loses on a micro-batch that does not fit its cache.
# Micro-batches to aim at for each pipeline stage after the first. The pipeline bubble is then a ninth of the time.
_MICROBATCHES_PER_STAGE = 8

Plan = list[list[Ints]]  # For each data-parallel rank, the rows of each of its micro-batches.


class _SortedRows:
    """Rows in prefix order, in which any range is a subtree.

    `tokens(piece)` is the number of tokens in such a range, with each shared token counted once. `work(piece)` is its
    FLOPs including attention, in units of one token's matmuls.
    """

    def __init__(
        self, index: RolloutIndex, rows: Ints, units: Ints | None, share_prefixes: bool, pair_cost: float
    ) -> None:
        """With `units`, the rows of each unit are neighbours, and share no prefix with those of another."""
        units = np.zeros(len(index), np.int64) if units is None else units
        self.rows = rows = rows[np.lexsort([index.tree_position[rows], units[rows]])]
        self.shared = shared = np.zeros(len(rows), np.int64)
        starts = np.flatnonzero(np.diff(units[rows], prepend=-1))
        self.units = [*map(range, starts.tolist(), [*starts[1:].tolist(), len(rows)])]
        if share_prefixes and len(rows) > 1:
            # Two rows' common prefix is at least the shortest one between any neighbours that lie between them.
            neighbours = np.zeros(len(index) + 1, np.int64)
            neighbours[index.tree_position] = index.shared
            shared[1:] = np.minimum.reduceat(neighbours, index.tree_position[rows] + 1)[:-1]
            shared[starts] = 0
        lengths = index.input_length[rows]
        self.tokens = self._range_cost(lengths, shared)
        # A token at position d attends to d keys.
        self.work = self._range_cost(*(depth + pair_cost * depth**2 / 2 for depth in (lengths, shared)))

    @staticmethod
    def _range_cost(whole: Ints | Floats, shared: Ints | Floats) -> Callable[[range], float]:
        """Return a function that gives a range's cost, from each row's whole cost and that of its shared prefix."""
        before, first = [0, *np.cumsum(whole - shared).tolist()], shared.tolist()
        return lambda piece: before[piece.stop] - before[piece.start] + first[piece.start]


def plan_microbatches(
    index: RolloutIndex,
    rows: Ints,
    layout: Layout,
    max_tokens: int,
    share_prefixes: bool,
    units: Ints | None = None,
    pair_cost: float = 0,
    usual_tokens: int | None = None,
) -> Plan:
    """Return each data-parallel rank's micro-batches, which together hold each of `rows` once.

    Every rank gets the same number of micro-batches, or collectives would hang, so some may be empty. A micro-batch
    has at most `max_tokens` for each context-parallel rank, unless one of its rows alone is that long. It has more
    than `usual_tokens` only to keep together rows that share much.

    `units` gives each of the index's rows a number. Rows with the same number go into one micro-batch, provided that
    every unit fits and no rank is left idle. `pair_cost` is the FLOPs of one query attending to one key, divided by
    the FLOPs of one token's matmuls.
    """
    if not len(rows):
        return [[] for _ in range(layout.dp)]
    multiple = layout.token_multiple
    most, budget = (size * layout.cp // multiple * multiple for size in (max_tokens, usual_tokens or max_tokens))
    ordered = _SortedRows(index, rows, units, share_prefixes, pair_cost)
    pieces = ordered.units
    keeps_units = units is not None and len(pieces) >= layout.dp and max(map(ordered.tokens, pieces)) <= most
    if not keeps_units:
        ordered = ordered if units is None else _SortedRows(index, rows, None, share_prefixes, pair_cost)
        pieces = _subtrees(ordered, budget, most)
    # The interleaved schedule takes micro-batches in rounds of one for each pipeline rank.
    round_size = layout.dp * (layout.pp if layout.vpp > 1 else 1)
    needed = sum(min(ordered.tokens(piece) / max(budget, 1), 1) for piece in pieces)
    # A pipeline idles while it fills and drains. Subtrees are split to fill it once, but not to shrink that bubble.
    for_pipeline = max(
        min(layout.pp, math.ceil(len(rows) / layout.dp)),
        min(_MICROBATCHES_PER_STAGE * (layout.pp - 1), len(pieces) // layout.dp),
    )
    count = math.ceil(max(needed, layout.dp * for_pipeline) / round_size) * round_size
    pieces = pieces if keeps_units else _split_largest(pieces, count, ordered)
    # Balancing FLOPs is better than balancing tokens, unless it takes more micro-batches.
    packings = (
        _pack_bins(pieces, ordered, weight, budget, count, round_size) for weight in (ordered.work, ordered.tokens)
    )
    return _assign_to_ranks(min(packings, key=len), ordered, layout.dp)


def _subtrees(ordered: _SortedRows, budget: int, most: int) -> list[range]:
    """Cut the rows into subtrees, by joining the neighbours with the longest common prefix first, while they fit.

    Neighbours that stay in different subtrees each compute their common prefix. Where that is a large share of
    their tokens, a subtree may grow past `budget`, up to `most`.
    """
    count = len(ordered.rows)
    stop_of, start_of = {n: n + 1 for n in range(count)}, {n + 1: n for n in range(count)}
    for boundary in np.argsort(-ordered.shared, kind="stable").tolist():
        saved = ordered.shared[boundary]
        if saved == 0:
            break
        start, stop = start_of[boundary], stop_of[boundary]
        costs = ordered.tokens(range(start, boundary)), ordered.tokens(range(boundary, stop))
        limit = most if saved >= min(costs) * _LARGE_SAVING else budget
        if saved >= min(costs) * _MIN_SAVING and sum(costs) - saved <= max(limit, *costs):
            del start_of[boundary], stop_of[boundary]
            stop_of[start], start_of[stop] = stop, start
    return [range(start, stop) for start, stop in stop_of.items()]


def _split_largest(pieces: list[range], count: int, ordered: _SortedRows) -> list[range]:
    """Halve the largest pieces until there are `count`, since a repeated prefix costs less than an idle rank."""

    def entry(piece: range) -> tuple[bool, float, int, int]:
        return len(piece) == 1, -ordered.work(piece), piece.start, piece.stop

    heap = sorted(map(entry, pieces))
    while len(heap) < count and not heap[0][0]:
        *_, start, stop = heapq.heappop(heap)
        halves = [(range(start, boundary), range(boundary, stop)) for boundary in range(start + 1, stop)]
        for half in min(halves, key=lambda pair: max(map(ordered.work, pair))):
            heapq.heappush(heap, entry(half))
    return [range(start, stop) for *_, start, stop in heap]


def _pack_bins(
    pieces: list[range], ordered: _SortedRows, weight: Callable[[range], float], budget: int, count: int, more: int
) -> list[list[range]]:
    """Put the pieces into `count` bins, heaviest first and each into the lightest bin.

    When a piece does not fit there, `more` bins are added.
    """
    bins: list[list[range]] = [[] for _ in range(count)]
    loads = [(0.0, number, 0.0) for number in range(count)]  # A heap of each bin's weight, number and tokens.
    for piece in sorted(pieces, key=lambda piece: (-weight(piece), piece.start)):
        tokens = ordered.tokens(piece)
        if bins[loads[0][1]] and loads[0][2] + tokens > budget:
            for _ in range(more):
                heapq.heappush(loads, (0, len(bins), 0))
                bins.append([])
        load, number, held = loads[0]
        heapq.heapreplace(loads, (load + weight(piece), number, held + tokens))
        bins[number].append(piece)
    return bins


def _assign_to_ranks(bins: list[list[range]], ordered: _SortedRows, ranks: int) -> Plan:
    """Give each rank one bin in each round, with the heaviest going to the least loaded rank."""
    weighed = sorted(((sum(map(ordered.work, pieces)), pieces) for pieces in bins), key=lambda item: -item[0])
    plan: Plan = [[] for _ in range(ranks)]
    loads = np.zeros(ranks)
    for start in range(0, len(weighed), ranks):
        for rank, (work, pieces) in zip(np.argsort(loads, kind="stable"), weighed[start : start + ranks], strict=True):
            loads[rank] += work
            plan[rank].append(np.sort(ordered.rows[[n for piece in pieces for n in piece]]))
    # The lightest go first and last, since a pipeline's other stages wait for those.
    return [batches[::2][::-1] + batches[1::2] for batches in plan]
