"""The shapes of the micro-batches that take the most memory, among those that a config allows. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from megarl.config.schema import Config
from megarl.config.tasks import task_configs
from megarl.envs.registry import environment_spec
from megarl.models.architecture import Architecture
from megarl.models.blocks.self_attention import KEY_COPIES_PER_QUERY
from megarl.models.layout import Layout


@dataclass(frozen=True)
class GroupShape:
    """A group of `rows` rows that share a prompt and nothing else. The lengths are in tokens."""

    prompt: int
    response: int
    rows: int

    @property
    def tokens(self) -> int:
        """The tokens that the model computes. A row's last token is only a target."""
        return self.prompt + self.rows * (self.response - 1)


@dataclass(frozen=True)
class BatchShape:
    """The sizes of one micro-batch that its memory depends on."""

    groups: tuple[GroupShape, ...]  # The largest first.
    tokens: int  # Over all context-parallel ranks.
    rows: int
    predictions: int  # Positions that go through the output layer.
    # For each context-parallel rank: the number of query runs, and of keys that attention gathers for them.
    runs: tuple[int, ...]
    keys: tuple[int, ...]


def longest_row(config: Config, model: Architecture) -> int:
    """Return the most tokens that a row can have."""
    return max(environment_spec(task).max_row_tokens(model.context) for task in task_configs(config))


def fullest_batches(config: Config, layout: Layout, row: int) -> list[BatchShape]:
    """Return four worst cases of each task, for rows of up to `row` tokens.

    They have the longest rows, the most trained tokens, the most query runs, and the most keys in one kernel call.
    """
    return [shape for task in task_configs(config) for shape in _fullest_of_task(task, layout, row)]


def _fullest_of_task(config: Config, layout: Layout, row: int) -> list[BatchShape]:
    multiple, rollout = layout.token_multiple, config.rollout
    assert config.train.max_tokens != "auto", "`token_budget` resolves it first."
    budget = max(config.train.max_tokens * layout.cp // multiple, 1) * multiple
    samples = rollout.samples if config.train.share_prefixes else 1
    # An episode's turns lie on one path of the tree, so they count as one long response.
    turns = environment_spec(config).max_turns() or row
    response = min(turns * rollout.max_new_tokens, row - 1)
    prompt = max(min(config.data.max_prompt_tokens or row, row - 2, budget - samples), 1)
    longest_padded = math.ceil((row - 1) / multiple) * multiple
    # FlashAttention gets a copy of a prompt's keys for each row only if the row has enough queries of its own.
    own_queries = min(response - 1, prompt // KEY_COPIES_PER_QUERY, (row - 1) // (KEY_COPIES_PER_QUERY + 1))
    copied_prompt = max(KEY_COPIES_PER_QUERY * own_queries, 1)
    return [
        _fill_batch(max(budget, longest_padded), GroupShape(row - response, response, samples), layout.cp),
        _fill_batch(budget, GroupShape(1, response, 1), layout.cp),
        _fill_batch(budget, GroupShape(prompt, min(response, 2), samples), layout.cp),
        _fill_batch(budget, GroupShape(copied_prompt, own_queries + 1, samples), layout.cp),
    ]


@cache
def _fill_batch(tokens: int, largest: GroupShape, cp: int) -> BatchShape:
    """Fill `tokens` with as many groups like `largest` as fit, and then with smaller ones."""
    groups, room = [], tokens
    while room:
        prompt = min(largest.prompt, room)
        response = min(largest.response, room - prompt + 1)
        rows = min(largest.rows, (room - prompt) // (response - 1)) if response > 1 else 1
        groups.append(GroupShape(prompt, response, rows))
        room -= groups[-1].tokens
    runs, keys = [0] * cp, [0] * cp
    for span, run_keys in _query_runs(groups, tokens // (2 * cp) if cp > 1 else tokens):
        rank = min(span, 2 * cp - 1 - span)  # A rank holds two mirrored spans.
        runs[rank], keys[rank] = runs[rank] + 1, keys[rank] + run_keys
    rows, predictions = sum(group.rows for group in groups), sum(group.rows * group.response for group in groups)
    return BatchShape(tuple(groups), tokens, rows, predictions, tuple(runs), tuple(keys))


def _query_runs(groups: list[GroupShape], width: int) -> Iterator[tuple[int, int]]:
    """Yield the span and the number of keys of each query run.

    Context parallelism cuts the batch into spans of `width` tokens. A row's unshared tokens form a run in each span.
    """
    start = 0
    for group in groups:
        length = group.prompt + group.response - 1
        for unshared in [length] + [group.response - 1] * (group.rows - 1):
            end = start + unshared
            for span in range(start // width, math.ceil(end / width)):
                yield span, length - max(end - (span + 1) * width, 0)
            start = end
