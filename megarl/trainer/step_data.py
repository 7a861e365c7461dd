"""One step's rollout as the trainer sees it: its mini-batches, and this rank's part of any set of its rows."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from megarl.config.schema import TrainConfig
from megarl.core.records import Floats, Ints, Rollout, Row
from megarl.core.sampling_masks import SAMPLING_LOGPROBS, check_mask
from megarl.models.megatron_model import Model
from megarl.planning.flops import Flops
from megarl.planning.token_budget import TokenBudget
from megarl.trainer.batching.loader import MicroBatchLoader
from megarl.trainer.batching.microbatch import MicroBatch
from megarl.trainer.batching.packing import Plan, plan_microbatches
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.metric_accumulator import MetricAccumulator
from megarl.trainer.model_runner import ModelRunner
from megarl.trainer.per_token_store import PerTokenStore, rows_by_rank


@dataclass(frozen=True)
class MiniBatch:
    """The rows of one optimizer step."""

    rows: Ints  # Row numbers in the rollout, including rows that are dropped for having no gradient.
    number: int  # Its place among the rollout's mini-batches.
    pass_number: int = 0  # How often the rollout has been gone through before.
    is_for_critic: bool = False


@dataclass(frozen=True)
class LocalBatch:
    """This data-parallel rank's part of a set of rows. It holds no tensors, so any model can run on it."""

    plan: Plan  # Every rank's micro-batches.
    rows: dict[int, Row]  # This rank's rows, by row number.
    uses_masks: bool = False  # train.sampling_mask

    @cached_property
    def sampler_logprobs(self) -> dict[int, Floats]:
        """The sampler's log-probs by row number, for the rows that have them."""
        sampled = {number: row.logprobs for number, row in self.rows.items() if row.logprobs is not None}
        return {n: self.rows[n].fields[SAMPLING_LOGPROBS] for n in sampled} if self.uses_masks else sampled


class StepData:
    """A rollout, with the metrics of training on it. Its methods are collectives unless they say otherwise."""

    def __init__(self, rollout: Rollout, policy: Model, config: TrainConfig, budget: TokenBudget) -> None:
        self._budget = budget
        self.rollout, self.index, self._policy, self._config = rollout, rollout.index, policy, config
        self.nonempty_rows = np.flatnonzero(self.index.output_length)
        self.output_tokens = int(self.index.output_length.sum())
        self.metrics = MetricAccumulator()
        if config.routing_replay:
            self.metrics.route_counts = torch.zeros(2, dtype=torch.int64, device=policy.device)

    def split(self, size: int | None) -> list[Ints]:
        """Cut the row numbers into consecutive mini-batches of `size`, or into one. This is no collective."""
        rows, size = np.arange(len(self.index)), size or max(len(self.index), 1)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def distribute(self, rows: Ints, units: Ints | None = None) -> LocalBatch:
        """Pack rows into micro-batches for all data-parallel ranks, and fetch this rank's rows.

        `units` marks rows that should stay in one micro-batch; see `plan_microbatches`.
        """
        config, layout, flops = self._config, self._policy.layout, Flops.of(self._policy.architecture)
        with self.metrics.timing("time/packing"):
            most, usual, pair_cost = self._budget.most, self._budget.usual, flops.pair / flops.token
            plan = plan_microbatches(self.index, rows, layout, most, config.share_prefixes, units, pair_cost, usual)
            local = rows_by_rank(plan)[parallel_state.get_data_parallel_rank()].tolist()
            fetched = run_on_all_ranks(self._fetch, local)
        return LocalBatch(plan, dict(zip(local, fetched, strict=True)), config.sampling_mask)

    def microbatches(self, local: LocalBatch, model: Model) -> MicroBatchLoader:
        """Return this rank's micro-batches as `model` needs them, with its own rotary embedding. No collective."""
        planned = local.plan[parallel_state.get_data_parallel_rank()]
        timing = partial(self.metrics.timing, "time/packing")
        # The routes are the policy's own choices. Any other model, such as a teacher, makes its own.
        route_counts = self.metrics.route_counts if model is self._policy else None
        shares = self._config.share_prefixes
        return MicroBatchLoader(planned, local.rows, model, shares, timing, route_counts, local.uses_masks)

    def forward(self, runner: ModelRunner, local: LocalBatch, record_gap: bool = False) -> PerTokenStore:
        """Run a model without gradients, and return its log-prob or value for each output token of the rows.

        With `record_gap`, the result is also compared with the sampler's log-probs.
        """

        def start_copy(batch: MicroBatch, output: Tensor) -> tuple[Ints, Tensor]:
            if record_gap:
                self.record_logprob_gap(local, batch, output)
            return batch.row_numbers, output.to("cpu", non_blocking=True)

        copies = runner.forward(self.microbatches(local, runner.model), start_copy)
        if copies and runner.model.device.type == "cuda":
            torch.cuda.synchronize()  # The pass's only wait for the GPU.
        values: dict[int, Floats] = {
            row: padded[: self.index.output_length[row]].copy()
            for numbers, output in copies
            for row, padded in zip(numbers.tolist(), output.numpy(), strict=True)
        }
        return PerTokenStore(self.index, local.plan, values)

    def record_logprob_gap(self, local: LocalBatch, batch: MicroBatch, logprobs: Tensor) -> None:
        """Record how far the unchanged policy's log-probs are from the sampler's. This is no collective.

        `logprobs` is [rows, longest response], like `batch.mask`.
        """
        if self.rollout.has_logprobs:
            gap = (logprobs - batch.pad(local.sampler_logprobs)).abs()
            self.metrics.add_mean("rollout/logprob_gap", gap, batch.mask)

    def _fetch(self, numbers: list[int]) -> list[Row]:
        rows = self.rollout.fetch(numbers)
        for row in rows if self._config.sampling_mask else ():
            check_mask(row)
        return rows
