"""Spreading a mini-batch's rows over ranks and micro-batches, from lengths and common prefixes alone."""

import heapq
import math
from dataclasses import dataclass

import numpy as np

from megarl.models.layout import Layout
from megarl.records import Ints, RolloutIndex

# Rows stay together only if that saves this share of the smaller side. Apart, they balance better.
_WORTH_KEEPING = 1 / 32

Plan = list[list[Ints]]  # For each data-parallel rank, the rows of each of its micro-batches.


@dataclass(frozen=True)
class _Sequence:
    """Rows in tree order. A range of them is a subtree, which costs its tokens less those shared within it."""

    rows: Ints
    shared: Ints
    new_before: Ints

    def cost(self, piece: range) -> int:
        return int(self.new_before[piece.stop] - self.new_before[piece.start] + self.shared[piece.start])


def plan_microbatches(
    index: RolloutIndex, rows: Ints, layout: Layout, max_tokens: int, share: bool, units: Ints | None = None
) -> Plan:
    """Every rank gets the same number of micro-batches, some perhaps empty, or collectives would hang.

    None exceeds the budget, unless it is no longer than one of its rows. `units` numbers each of the index's
    rows; rows with the same number share a micro-batch, provided that all such sets fit and no rank is left idle.
    """
    if not len(rows):
        return [[] for _ in range(layout.dp)]
    budget = max_tokens * layout.cp // layout.token_multiple * layout.token_multiple
    whole = None if units is None else _whole_units(index, rows, units, share)
    if whole and (len(whole[1]) < layout.dp or max(map(whole[0].cost, whole[1])) > budget):
        whole = None
    sequence = whole[0] if whole else _in_tree_order(index, rows, share)
    pieces = whole[1] if whole else _subtrees(sequence, budget)
    # The interleaved schedule takes micro-batches in rounds of one for each pipeline rank.
    round_size = layout.dp * (layout.pp if layout.vpp > 1 else 1)
    needed = sum(min(sequence.cost(piece) / max(budget, 1), 1) for piece in pieces)
    count = math.ceil(max(needed, layout.dp * min(layout.pp, math.ceil(len(rows) / layout.dp))) / round_size)
    pieces = pieces if whole else _at_least(pieces, count * round_size, sequence)
    bins = _fill(pieces, sequence, budget, count * round_size, round_size)
    return _deal(bins, sequence, layout.dp)


def _in_tree_order(index: RolloutIndex, rows: Ints, share: bool) -> _Sequence:
    rows = rows[np.argsort(index.tree_position[rows])]
    shared = np.zeros(len(rows), np.int64)
    if share and len(rows) > 1:
        # Two rows share at least the least that any neighbours between them share.
        neighbours = np.empty(len(index), np.int64)
        neighbours[index.tree_position] = index.shared
        positions = index.tree_position[rows]
        shared[1:] = np.minimum.reduceat(neighbours[: positions[-1] + 1], positions[:-1] + 1)
    return _sequence(rows, index.input_length[rows], shared)


def _sequence(rows: Ints, lengths: Ints, shared: Ints) -> _Sequence:
    return _Sequence(rows, shared, np.concatenate([[0], np.cumsum(lengths - shared)]))


def _whole_units(index: RolloutIndex, rows: Ints, units: Ints, share: bool) -> tuple[_Sequence, list[range]]:
    parts = [_in_tree_order(index, rows[units[rows] == unit], share) for unit in np.unique(units[rows])]
    ordered, ends = np.concatenate([part.rows for part in parts]), np.cumsum([len(part.rows) for part in parts])
    sequence = _sequence(ordered, index.input_length[ordered], np.concatenate([part.shared for part in parts]))
    return sequence, [range(end - len(part.rows), end) for end, part in zip(ends, parts, strict=True)]


def _subtrees(sequence: _Sequence, budget: int) -> list[range]:
    """Join neighbours, those that share most first, while they fit. What is left apart repeats its prefix."""
    count = len(sequence.rows)
    stop_of, start_of = {n: n + 1 for n in range(count)}, {n + 1: n for n in range(count)}
    for seam in np.argsort(-sequence.shared, kind="stable").tolist():
        saved = sequence.shared[seam]
        if saved == 0:
            break
        start, stop = start_of[seam], stop_of[seam]
        costs = sequence.cost(range(start, seam)), sequence.cost(range(seam, stop))
        if saved >= min(costs) * _WORTH_KEEPING and sum(costs) - saved <= max(budget, *costs):
            del start_of[seam], stop_of[seam]
            stop_of[start], start_of[stop] = stop, start
    return [range(start, stop) for start, stop in stop_of.items()]


def _at_least(pieces: list[range], count: int, sequence: _Sequence) -> list[range]:
    """Halve the largest pieces until there are enough: a repeated prefix is cheaper than an idle rank."""

    def entry(piece: range) -> tuple[bool, int, int, int]:
        return len(piece) == 1, -sequence.cost(piece), piece.start, piece.stop

    heap = sorted(map(entry, pieces))
    while len(heap) < count and not heap[0][0]:
        *_, start, stop = heapq.heappop(heap)
        halves = [(range(start, seam), range(seam, stop)) for seam in range(start + 1, stop)]
        for half in min(halves, key=lambda pair: max(map(sequence.cost, pair))):
            heapq.heappush(heap, entry(half))
    return [range(start, stop) for *_, start, stop in heap]


def _fill(pieces: list[range], sequence: _Sequence, budget: int, count: int, more: int) -> list[list[range]]:
    """The largest piece goes to the emptiest bin. When it does not fit there, `more` bins are added."""
    bins: list[list[range]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for piece in sorted(pieces, key=lambda piece: (-sequence.cost(piece), piece.start)):
        cost = sequence.cost(piece)
        if bins[loads[0][1]] and loads[0][0] + cost > budget:
            for _ in range(more):
                heapq.heappush(loads, (0, len(bins)))
                bins.append([])
        load, number = loads[0]
        heapq.heapreplace(loads, (load + cost, number))
        bins[number].append(piece)
    return bins


def _deal(bins: list[list[range]], sequence: _Sequence, ranks: int) -> Plan:
    """In each round the least loaded rank gets the largest bin."""
    costed = sorted(((sum(map(sequence.cost, pieces)), pieces) for pieces in bins), key=lambda item: -item[0])
    plan: Plan = [[] for _ in range(ranks)]
    loads = np.zeros(ranks, np.int64)
    for start in range(0, len(costed), ranks):
        for rank, (cost, pieces) in zip(np.argsort(loads, kind="stable"), costed[start : start + ranks], strict=True):
            loads[rank] += cost
            plan[rank].append(np.sort(sequence.rows[[n for piece in pieces for n in piece]]))
    return plan
