"""Builds the `RolloutIndex` that ranks plan a step from, one group at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megarl.core.prefixes import sort_by_prefix
from megarl.core.records import Floats, Ints, RolloutIndex, Row
from megarl.core.routes import sharing_keys

_COLUMNS = ("group", "episode", "reward", "input_length", "output_length", "tree_position", "shared")


@dataclass(frozen=True)
class GroupMetadata:
    """One group's part of a `RolloutIndex`, whose fields these mirror. Each array but `prefix` is [rows]."""

    prefix: Ints  # The `sharing_keys` that all its prompts begin with. They show what groups share.
    episode: Ints  # Numbered from 0 within the group.
    reward: Floats
    input_length: Ints
    output_length: Ints
    tree_position: Ints
    shared: Ints
    task: str = ""
    terms: dict[str, Floats] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.episode)


def describe_group(
    rows: Sequence[Row],
    episodes: Sequence[int],
    rewards: Sequence[float],
    task: str = "",
    extras: Sequence[dict[str, float]] = (),
) -> GroupMetadata:
    """Return the metadata of a group's rows. `episodes`, `rewards` and any `extras` have an entry for each row."""
    names = {name for own in extras for name in own}
    inputs = [sharing_keys(row) for row in rows]
    order, shared = sort_by_prefix(inputs)
    position = np.argsort(order)
    return GroupMetadata(
        prefix=inputs[0][: min([len(rows[0].prompt_ids), *shared[1:]])].copy(),
        episode=np.unique(episodes, return_inverse=True)[1],
        reward=np.array(rewards, np.float64),
        input_length=np.array([len(ids) for ids in inputs]),
        output_length=np.array([len(row.output_ids) for row in rows]),
        tree_position=position,
        shared=np.array(shared)[position],
        task=task,
        terms={name: np.array([own.get(name, np.nan) for own in extras], np.float64) for name in names},
    )


def build_index(groups: Sequence[GroupMetadata], row_numbers: Sequence[Sequence[int]] | None = None) -> RolloutIndex:
    """Join the groups' metadata. Rows are numbered group after group, unless `row_numbers` gives each group's."""
    total = sum(map(len, groups))
    columns: dict[str, Any] = {name: np.zeros(total, float if name == "reward" else int) for name in _COLUMNS}
    terms = {name: np.full(total, np.nan) for name in sorted({name for group in groups for name in group.terms})}
    index = RolloutIndex(**columns, tasks=tuple(group.task for group in groups), terms=dict(terms))
    if row_numbers is None:
        ends = np.cumsum([len(group) for group in groups], dtype=int)
        row_numbers = [range(end - len(group), end) for end, group in zip(ends, groups, strict=True)]
    rows_before = episodes_before = 0
    for number, shared_prefix in zip(*sort_by_prefix([group.prefix for group in groups]), strict=True):
        group, rows = groups[number], list(row_numbers[number])
        index.group[rows] = number
        index.episode[rows] = group.episode + episodes_before
        index.reward[rows] = group.reward
        index.input_length[rows] = group.input_length
        index.output_length[rows] = group.output_length
        index.tree_position[rows] = group.tree_position + rows_before
        index.shared[rows] = np.where(group.tree_position == 0, shared_prefix, group.shared)
        for name, values in group.terms.items():
            terms[name][rows] = values
        rows_before += len(group)
        episodes_before += int(group.episode.max()) + 1
    return index


def constant_groups(index: RolloutIndex) -> float:
    """Return the fraction of groups whose rewards are all equal."""
    groups, first_row, group_of = np.unique(index.group, return_index=True, return_inverse=True)
    varied = np.unique(group_of[index.reward != index.reward[first_row][group_of]])
    return 1 - len(varied) / max(len(groups), 1)
