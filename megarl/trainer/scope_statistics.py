"""Statistics that an objective sums over several rows, such as the spread of ratios from which ACPO sets its clip.

A scope is the consecutive rows of a mini-batch that share one sum. The packer keeps a scope in one micro-batch where
it can. Where it cannot, an extra forward pass adds up the parts before the update.
"""

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.algorithms.objectives.interface import LossInputs, Objective
from megarl.core.records import Floats, Ints
from megarl.trainer.batching.loader import MicroBatchLoader
from megarl.trainer.batching.microbatch import MicroBatch
from megarl.trainer.batching.packing import Plan
from megarl.trainer.collectives import call_plugin
from megarl.trainer.guarded_loss import DeferredError
from megarl.trainer.model_runner import ModelRunner
from megarl.trainer.per_token_store import is_last_stage
from megarl.trainer.step_data import MiniBatch


class ScopeStatistics:
    """Sums an objective's `row_statistics` over each scope, however its rows are packed."""

    def __init__(self, objective: Objective, minibatch_rows: list[Ints], total_rows: int) -> None:
        self._objective = objective
        rows_per_scope = call_plugin("algorithm.objective", objective.scope_rows)
        self.scope_of = np.zeros(total_rows, np.int64)  # Each row's scope, numbered within its mini-batch.
        for rows in minibatch_rows:
            self.scope_of[rows] = np.arange(len(rows)) // (rows_per_scope or len(rows))

    def is_split(self, plan: Plan) -> bool:
        """Return whether the rows of any scope are in more than one micro-batch."""
        scopes = [np.unique(self.scope_of[batch]).tolist() for batches in plan for batch in batches]
        return sum(map(len, scopes)) > len({scope for batch in scopes for scope in batch})

    def sum_over_ranks(
        self, runner: ModelRunner, microbatches: MicroBatchLoader, minibatch: MiniBatch, old: dict[int, Floats] | None
    ) -> Tensor | None:
        """Run a forward pass without gradients, and return every scope's sums, [scopes, ...], on the last stage.

        `old` has the old log-probs of this rank's rows, or is None if the objective needs none.
        """
        sums: list[Tensor] = []
        error = DeferredError("algorithm.objective")

        def add_sums(batch: MicroBatch, logprobs: Tensor) -> None:
            with error.catching():
                sums.append(self._sum_by_scope(batch, minibatch, logprobs, logprobs if old is None else batch.pad(old)))

        runner.forward(microbatches, add_sums)
        error.raise_on_all_ranks()
        if not is_last_stage():
            return None
        totals = torch.stack(sums).sum(0)
        dist.all_reduce(totals, group=parallel_state.get_data_parallel_group())
        return totals

    def for_rows(self, batch: MicroBatch, minibatch: MiniBatch, inputs: LossInputs, totals: Tensor | None) -> Tensor:
        """Return the sums of each row's scope, [rows, ...], from `totals` or else from this micro-batch alone."""
        if totals is None:
            totals = self._sum_by_scope(batch, minibatch, inputs.logprobs, inputs.old_logprobs)
        return totals[batch.per_row(self.scope_of)]

    def _sum_by_scope(self, batch: MicroBatch, minibatch: MiniBatch, logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
        by_row = self._objective.row_statistics(batch.mask, logprobs, old_logprobs)
        scopes = int(self.scope_of[minibatch.rows[-1]]) + 1
        return by_row.new_zeros(scopes, *by_row.shape[1:]).index_add_(0, batch.per_row(self.scope_of), by_row)
