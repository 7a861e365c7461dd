"""One rollout as this rank works on it: its share of any rows, and the columns computed so far."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from megarl.config.schema import TrainConfig
from megarl.core.records import Floats, Ints, Rollout, Row
from megarl.models.megatron_model import Model
from megarl.planning.flops import Flops
from megarl.trainer.batching.microbatch import LazyBatch, MicroBatch, build_microbatch
from megarl.trainer.batching.packing import Plan, plan_microbatches
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.metric_accumulator import MetricAccumulator
from megarl.trainer.model_runner import ModelRunner, StopCheck
from megarl.trainer.per_token_store import PerTokenStore, rows_by_rank


@dataclass(frozen=True)
class LocalBatch:
    """This data-parallel rank's part of some rows."""

    plan: Plan
    batches: list[LazyBatch]
    rows: dict[int, Row]

    def read(self, column: PerTokenStore) -> dict[int, Floats]:
        """Every rank calls this. Only the last stage, which computes losses, gets anything."""
        return column.fetch(self.plan) if self.batches and is_last_stage() else {}

    def sampler_logprobs(self) -> dict[int, Floats]:
        return {number: row.logprobs for number, row in self.rows.items() if row.logprobs is not None}


def is_last_stage() -> bool:
    return bool(parallel_state.is_pipeline_last_stage(ignore_virtual=True))


class Step:
    def __init__(self, rollout: Rollout, model: Model, config: TrainConfig) -> None:
        self.rollout, self.index, self._model, self._config = rollout, rollout.index, model, config
        self.nonempty = np.flatnonzero(self.index.output_length)
        self.tokens = int(self.index.output_length.sum())
        self.columns: dict[str, PerTokenStore] = {}
        self.tally = MetricAccumulator()

    def minibatches(self, size: int | None) -> list[Ints]:
        rows, size = np.arange(len(self.index)), size or max(len(self.index), 1)
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def plan(self, rows: Ints, units: Ints | None = None) -> Plan:
        config, flops = self._config, Flops.of(self._model.architecture)
        sizes = self._model.layout, config.max_tokens, config.share_prefixes
        with self.tally.timing("time/packing"):
            return plan_microbatches(self.index, rows, *sizes, units, flops.pair / flops.token)

    def share(self, plan: Plan) -> LocalBatch:
        rank = parallel_state.get_data_parallel_rank()
        with self.tally.timing("time/packing"):
            mine = rows_by_rank(plan)[rank].tolist()
            rows = dict(zip(mine, run_on_all_ranks(lambda: self.rollout.fetch(mine)), strict=True))
        return LocalBatch(plan, [partial(self._build, numbers, rows) for numbers in plan[rank]], rows)

    def _build(self, numbers: Ints, rows: dict[int, Row]) -> MicroBatch:
        with self.tally.timing("time/packing"):
            return build_microbatch(numbers, [rows[n] for n in numbers], self._model, self._config.share_prefixes)

    def compute(self, name: str, passes: ModelRunner, share: LocalBatch, pause: StopCheck) -> dict[int, Floats]:
        """Run a gradient-free pass, and keep its result as a column."""

        def start_copy(batch: MicroBatch, output: Tensor) -> tuple[Ints, Tensor]:
            if name == "old":
                self.tally_gap(share, batch, output)
            return batch.row_numbers, output.to("cpu", non_blocking=True)

        copies = passes.forward(share.batches, start_copy, pause)
        if copies and self._model.device.type == "cuda":
            torch.cuda.synchronize()  # The pass's only wait for the GPU.
        values: dict[int, Floats] = {
            row: padded[: self.index.output_length[row]].copy()
            for numbers, output in copies
            for row, padded in zip(numbers.tolist(), output.numpy(), strict=True)
        }
        self.store(name, share, values)
        return values

    def store(self, name: str, share: LocalBatch, values: dict[int, Floats]) -> None:
        self.columns[name] = PerTokenStore(self.index, share.plan, values)

    def tally_gap(self, share: LocalBatch, batch: MicroBatch, logprobs: Tensor) -> None:
        if self.rollout.has_logprobs:
            self.tally.add_mean(
                "rollout/logprob_gap", (logprobs - batch.pad(share.sampler_logprobs())).abs(), batch.mask
            )
