"""One rollout's passes and updates. The layout changes their speed and memory, never their result."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from megarl.algorithms.advantages import row_advantages
from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.clipped import clipped_loss
from megarl.algorithms.objective import LossInputs, needs_every_row, total_loss
from megarl.job import Job
from megarl.models.megatron_model import load_model
from megarl.records import Floats, Ints, Rollout, Row
from megarl.trainer.collectives import together
from megarl.trainer.columns import Column, rows_by_rank
from megarl.trainer.head import Head
from megarl.trainer.microbatch import MicroBatch, build_microbatch
from megarl.trainer.offload import Offloaded
from megarl.trainer.optimizer import Optimizer
from megarl.trainer.packing import Plan, plan_microbatches
from megarl.trainer.passes import Passes, Pause
from megarl.trainer.tally import Tally


@dataclass
class Annotated:
    """A rollout with all that its updates read."""

    rollout: Rollout
    advantages: Floats
    minibatches: list[Ints]
    has_gradient: Ints  # The other rows are never computed, and still count in denominators.
    tally: Tally
    old: Column | None = None  # For the rows after the first mini-batch.
    reference: Column | None = None

    @cached_property
    def tokens(self) -> int:
        return int(self.rollout.index.output_length.sum())


class Trainer:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._config = config = job.config
        dtype, recompute = getattr(torch, job.dtype), config.train.recompute == "full"
        group = parallel_state.get_tensor_model_parallel_group()
        head = Head(job.model.architecture.vocabulary, config.rollout.temperature, config.train.head_chunk, group)

        self._reference = None
        if config.algorithm.kl_coef:
            self._reference = Passes(together(lambda: load_model(job.model, job.layout, dtype, device)), head)
            weights = [parameter for _, parameter in self._reference.model.parameters()]
            self._reference_weights = Offloaded(weights if config.train.offload_reference else [])
        start = job.resume.folder if job.resume else job.model
        self.policy = together(lambda: load_model(start, job.layout, dtype, device, recompute))
        self.optimizer = Optimizer(self.policy, config.optim, config.train.offload_optimizer)
        self._passes = Passes(self.policy, head, entropy_grad=bool(config.algorithm.entropy_coef))
        self._is_last_stage = parallel_state.is_pipeline_last_stage(ignore_virtual=True)

    def annotate(self, rollout: Rollout, pause: Pause) -> Annotated:
        """Advantages, mini-batches, and the gradient-free passes that the updates cannot do without."""
        index, algorithm = rollout.index, self._config.algorithm
        advantages = row_advantages(index, algorithm.std, algorithm.std_epsilon)
        rows, size = np.arange(len(index)), self._config.train.minibatch_rows or max(len(index), 1)
        has_tokens = index.output_length > 0
        live = rows[has_tokens & ((advantages != 0) | needs_every_row(algorithm))]
        minibatches: list[Ints] = [rows[start : start + size] for start in range(0, len(rows), size)]
        step = Annotated(rollout, advantages, minibatches, live, Tally())

        # The first mini-batch meets unchanged weights, so its own forward pass gives its old log-probs.
        later = live[live >= size] if algorithm.old_logprobs == "trainer" else live[:0]
        if rollout.has_logprobs and has_tokens.any() and not len(later) and not (live < size).any():
            later = rows[has_tokens][:1]  # Otherwise nothing in this step would check the sampler.
        step.old = self._column(self._passes, step, later, pause)
        if self._reference:
            with self._reference_weights.on_device(changes=False):
                step.reference = self._column(self._reference, step, live, pause)
        return step

    def update(self, step: Annotated, number: int, rate: float, pause: Pause) -> bool:
        """One optimizer step, on mini-batch `number`. False if it was skipped for a non-finite gradient."""
        algorithm, rows = self._config.algorithm, step.minibatches[number]
        tokens = int(step.rollout.index.output_length[rows].sum())
        horizon = algorithm.horizon or self._config.rollout.max_new_tokens
        aggregate = Aggregator(algorithm.aggregation, len(rows), tokens, horizon)
        plan, batches, fetched = self._pack(step.rollout, np.intersect1d(rows, step.has_gradient))
        old, reference = None, None
        if self._is_last_stage and batches:
            if algorithm.old_logprobs == "sampler":
                old = _sampler_logprobs(fetched)
            elif number > 0 and step.old:
                old = step.old.fetch(plan)
            reference = step.reference.fetch(plan) if step.reference else None

        def loss(batch: MicroBatch, logprobs: Tensor, entropy: Tensor) -> Tensor:
            def padded(values: dict[int, Floats]) -> Tensor:
                return batch.pad([values[row] for row in batch.row_numbers])

            advantages = torch.from_numpy(step.advantages[batch.row_numbers]).to(logprobs)
            inputs = LossInputs(
                mask=batch.mask,
                logprobs=logprobs,
                old_logprobs=logprobs.detach() if old is None else padded(old),
                advantages=advantages[:, None].expand_as(logprobs),
                entropy=entropy,
                ref_logprobs=None if reference is None else padded(reference),
            )
            value, metrics = total_loss(clipped_loss, inputs, algorithm, aggregate)
            step.tally.add("train/loss", value / len(step.minibatches))
            step.tally.add("train/rows", len(batch.row_numbers))
            step.tally.add("train/tokens", batch.size)
            for name, values in metrics.items():
                if values.dtype == torch.bool:  # A share of all tokens: a dropped row is never clipped.
                    step.tally.add(f"train/{name}", (values & batch.mask).sum() / step.tokens)
                else:
                    step.tally.add_mean(f"train/{name}", values, batch.mask)
            if number == 0:
                _tally_gap(step, batch, logprobs, fetched)
            return value

        self.optimizer.zero_grad()
        self._passes.backward(self.optimizer.modules, batches, loss, pause)
        norm = self.optimizer.step(rate)
        step.tally.norms.append(norm)
        return math.isfinite(norm)

    def _pack(self, rollout: Rollout, rows: Ints) -> tuple[Plan, list[MicroBatch], dict[int, Row]]:
        train, rank = self._config.train, parallel_state.get_data_parallel_rank()
        plan = plan_microbatches(rollout.index, rows, self.policy.layout, train.max_tokens, train.share_prefixes)
        mine = rows_by_rank(plan)[rank].tolist()
        fetched = dict(zip(mine, rollout.fetch(mine), strict=True))
        batches = [
            build_microbatch(numbers, [fetched[n] for n in numbers], self.policy, train.share_prefixes)
            for numbers in plan[rank]
        ]
        return plan, batches, fetched

    def _column(self, passes: Passes, step: Annotated, rows: Ints, pause: Pause) -> Column:
        plan, batches, fetched = self._pack(step.rollout, rows)
        values: dict[int, Floats] = {}
        for batch, logprobs in zip(batches, passes.logprobs(batches, pause), strict=self._is_last_stage):
            values |= zip(batch.row_numbers.tolist(), batch.unpad(logprobs), strict=True)
            if passes is self._passes:
                _tally_gap(step, batch, logprobs, fetched)
        return Column(step.rollout.index, plan, values, self.policy.device)


def _sampler_logprobs(rows: dict[int, Row]) -> dict[int, Floats]:
    return {number: row.logprobs for number, row in rows.items() if row.logprobs is not None}


def _tally_gap(step: Annotated, batch: MicroBatch, logprobs: Tensor, rows: dict[int, Row]) -> None:
    if step.rollout.has_logprobs:
        sampled = _sampler_logprobs({number: rows[number] for number in batch.row_numbers})
        step.tally.add_mean("rollout/logprob_gap", (logprobs - batch.pad([*sampled.values()])).abs(), batch.mask)
