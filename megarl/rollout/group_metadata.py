"""From rows to the metadata that ranks plan from, one group at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from megarl.core.prefixes import sort_by_prefix
from megarl.core.records import Floats, Ints, RolloutIndex, Row


@dataclass(frozen=True)
class GroupMetadata:
    """A group without its tokens. Each array but `stem` has an entry for each row."""

    stem: Ints  # Prompt tokens that all rows begin with, by which groups are found to share a prefix.
    episode: Ints  # Numbered from 0 within the group.
    reward: Floats
    input_length: Ints
    output_length: Ints
    tree_position: Ints
    shared: Ints

    def __len__(self) -> int:
        return len(self.episode)


def describe_group(rows: Sequence[Row], episodes: Sequence[int], rewards: Sequence[float]) -> GroupMetadata:
    inputs = [row.input_ids for row in rows]
    order, shared = sort_by_prefix(inputs)
    position = np.argsort(order)
    return GroupMetadata(
        stem=inputs[0][: min([len(rows[0].prompt_ids), *shared[1:]])].copy(),
        episode=np.unique(episodes, return_inverse=True)[1],
        reward=np.array(rewards, np.float64),
        input_length=np.array([len(ids) for ids in inputs]),
        output_length=np.array([len(row.output_ids) for row in rows]),
        tree_position=position,
        shared=np.array(shared)[position],
    )


def build_index(outlines: Sequence[GroupMetadata], places: Sequence[Sequence[int]] | None = None) -> RolloutIndex:
    """Rows follow each other group by group, unless `places` gives each group's row numbers."""
    total = sum(map(len, outlines))
    index = RolloutIndex(*(np.zeros(total, float if name == "reward" else int) for name in _COLUMNS))
    if places is None:
        ends = np.cumsum([len(outline) for outline in outlines], dtype=int)
        places = [range(end - len(outline), end) for end, outline in zip(ends, outlines, strict=True)]
    rows_before = episodes_before = 0
    for group, shared_stem in zip(*sort_by_prefix([outline.stem for outline in outlines]), strict=True):
        outline, rows = outlines[group], list(places[group])
        index.group[rows] = group
        index.episode[rows] = outline.episode + episodes_before
        index.reward[rows] = outline.reward
        index.input_length[rows] = outline.input_length
        index.output_length[rows] = outline.output_length
        index.tree_position[rows] = outline.tree_position + rows_before
        index.shared[rows] = np.where(outline.tree_position == 0, shared_stem, outline.shared)
        rows_before += len(outline)
        episodes_before += int(outline.episode.max()) + 1
    return index


def constant_groups(index: RolloutIndex) -> float:
    """The share of groups whose rewards are all equal."""
    groups, first_row, group_of = np.unique(index.group, return_index=True, return_inverse=True)
    varied = np.unique(group_of[index.reward != index.reward[first_row][group_of]])
    return 1 - len(varied) / max(len(groups), 1)


_COLUMNS = [field.name for field in fields(RolloutIndex)]
