"""Synthetic rollouts with the largest micro-batches that a config allows, and just enough of them to reach the peak."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, cycle, groupby, islice
from typing import Any

import numpy as np

from megarl.core.records import Ints, Rollout, RolloutIndex, Row
from megarl.planning.batch_shapes import BatchShape, GroupShape, fullest_batches, longest_row
from megarl.planning.job import Job
from megarl.rollout.group_metadata import build_index, describe_group
from megarl.trainer.batching.packing import Plan

_EMPTY_ROW = Row(np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0, np.float32))


class SyntheticRollouts:
    """Makes the rollouts, and replaces the packer.

    All of one rollout's micro-batches have the same number of tokens, and go to the first data-parallel rank.
    """

    def __init__(self, job: Job, microbatches: int | None) -> None:
        self._job, self._microbatches = job, microbatches
        self._batches: list[Ints] = []
        self.hidden_shape: list[int] = []  # The shape of the hidden states that pipeline stages send each other.

    def rollouts(self) -> Iterator[tuple[Rollout, int]]:
        """Yield each rollout, with the number of rows in each of its mini-batches."""
        config, layout, model = self._job.config, self._job.layout, self._job.model.architecture
        shapes = fullest_batches(config, layout, longest_row(config, model))
        for tokens, alike in groupby(shapes, lambda shape: shape.tokens):
            shards = layout.cp * (layout.tp if layout.sequence_parallel else 1)
            self.hidden_shape = [tokens // shards, 1, model.hidden]
            yield self._rollout(self._minibatches(list(alike)))

    def plan(self, _: RolloutIndex, rows: Ints, *__: Any) -> Plan:
        """Replace `plan_microbatches`: return the current rollout's fixed micro-batches that hold any of `rows`."""
        local = [batch for batch in self._batches if np.isin(batch, rows).any()]
        return [local, *([[batch[:0] for batch in local]] * (self._job.layout.dp - 1))]

    def _minibatches(self, shapes: list[BatchShape]) -> list[list[BatchShape]]:
        """Return the shapes of each mini-batch's micro-batches.

        A config with several updates in a step gets two, since only the later ones read stored log-probs.
        """
        config, layout = self._job.config, self._job.layout
        first = [shapes[:1]] if config.train.minibatch_rows else []
        # One more than a pipeline has in flight, since the schedule keeps the one before.
        number = self._microbatches or max(len(shapes) - len(first), 2 * layout.pp if layout.vpp > 1 else layout.pp + 1)
        minibatches = [*first, list(islice(cycle(reversed(shapes)), number))]
        round_size = layout.pp if layout.vpp > 1 else 1  # The interleaved schedule takes whole rounds.
        return [batches + batches[-1:] * (-len(batches) % round_size) for batches in minibatches]

    def _rollout(self, minibatches: list[list[BatchShape]]) -> tuple[Rollout, int]:
        size = max(sum(shape.rows for shape in shapes) for shapes in minibatches)
        rows: list[Row] = []
        self._batches, tokens = [], count(1)
        for shapes in minibatches:
            start = len(rows)
            for shape in shapes:
                batch = [row for group in shape.groups for row in _group_rows(group, tokens)]
                self._batches.append(np.arange(len(rows), len(rows) + len(batch)))
                rows += batch
            rows += [_EMPTY_ROW] * (size - (len(rows) - start))  # Mini-batches are cut by their number of rows.
        if self._job.config.train.routing_replay and (experts := (model := self._job.model.architecture).experts):
            route = np.tile(np.arange(experts.per_token, dtype=np.uint8), (len(model.expert_layers), 1))
            rows = [replace(row, routes=np.broadcast_to(route, (len(row.input_ids), *route.shape))) for row in rows]
        metadata = describe_group(rows, range(len(rows)), [1.0] * len(rows))
        return Rollout(build_index([metadata]), lambda numbers: [rows[number] for number in numbers]), size


def _group_rows(group: GroupShape, tokens: Iterator[int]) -> list[Row]:
    """Return a group's rows. Each prompt and response repeats a token of its own, so that only prompts are shared."""
    prompt, logprobs = np.full(group.prompt, next(tokens)), np.zeros(group.response, np.float32)
    return [Row(prompt, np.full(group.response, next(tokens)), logprobs) for _ in range(group.rows)]
