"""Splitting tree attention into the keys that many queries share, and the few that are left to each query run.

A shared stretch of keys is attended to once, by all the queries below it. The parts are merged by their log-sum-exp.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from megarl.core.prefixes import common_prefix
from megarl.core.records import Ints
from megarl.models.attention.tree import QueryRun


@dataclass(frozen=True)
class SharedKeys:
    """Keys that every one of some consecutive queries sees."""

    queries: slice
    keys: Ints
    level: int  # How many stretches these queries see before this one. Stretches of one level share no query.


def split_shared(
    runs: Sequence[QueryRun], shortest: int = 1, copies_per_query: int = 0
) -> tuple[list[SharedKeys], list[QueryRun]]:
    """Return the stretches of shared keys, and the runs without them.

    A stretch is taken out if it has at least `shortest` keys, and if copying it for each of its runs would make more
    than `copies_per_query` copies of a key for each of their queries. Otherwise it stays with the keys after it.
    `runs` must cover the queries in order. A tree is packed depth first, so the runs below a stretch are neighbours.
    """
    before = [run.keys[: len(run.keys) - run.length] for run in runs]  # What even a run's first query sees.
    common = [common_prefix(first, second) for first, second in pairwise(before)]
    shared, taken, pending = [], [0] * len(runs), [(range(len(runs)), shortest, 0)]
    while pending:
        members, depth, level = pending.pop()
        for group in _neighbours(members, common, depth):
            first, last = group[0], group[-1]
            start, end = taken[first], min(common[first:last], default=len(before[first]))
            if end < depth:
                continue
            queries = slice(runs[first].start, runs[last].start + runs[last].length)
            if len(group) * (end - start) > copies_per_query * (queries.stop - queries.start):
                shared.append(SharedKeys(queries, before[first][start:end], level))
                taken[first : last + 1] = [end] * len(group)
                pending.append((group, end + shortest, level + 1))
            else:
                pending.append((group, end + 1, level))
    return shared, [QueryRun(run.start, run.length, run.keys[count:]) for run, count in zip(runs, taken, strict=True)]


def _neighbours(members: range, common: list[int], depth: int) -> Iterator[range]:
    """Divide consecutive runs into groups that have their first `depth` keys in common."""
    cuts = [number + 1 for number in members[:-1] if common[number] < depth]
    return (range(*bounds) for bounds in pairwise([members.start, *cuts, members.stop]))
