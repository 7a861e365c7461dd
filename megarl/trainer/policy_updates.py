"""The policy's optimizer steps on one rollout. The layout changes their speed and memory, never their result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.correction import importance_weights
from megarl.algorithms.objectives.interface import LossInputs, Objective
from megarl.config.schema import Config
from megarl.core.errors import MegarlError
from megarl.core.records import Floats, Ints
from megarl.core.tracebacks import errors_attributed_to
from megarl.trainer.batching.microbatch import MicroBatch
from megarl.trainer.collectives import call_plugin, run_on_all_ranks
from megarl.trainer.learner import Learner
from megarl.trainer.model_runner import StopCheck
from megarl.trainer.step import LocalBatch, Step, is_last_stage


class PolicyUpdates:
    """`advantages` has one for each row. Without it they are per token, in the step's column of that name."""

    def __init__(
        self, step: Step, policy: Learner, objective: Objective, config: Config, advantages: Floats | None
    ) -> None:
        self._step, self._policy, self._objective, self._config = step, policy, objective, config
        self._advantages, self._minibatches = advantages, step.minibatches(config.train.minibatch_rows)
        self._correction = config.correction
        self._scope = np.zeros(len(step.index), np.int64)  # Numbered within each mini-batch.
        self._scope_rows = call_plugin("algorithm.objective", objective.scope_rows)
        self._live = [self._with_gradient(rows) for rows in self._minibatches]

    @property
    def live_rows(self) -> Ints:
        """The rest are never computed, and still count in denominators."""
        return np.concatenate([self._step.nonempty[:0], *self._live])

    @property
    def rows_needing_old(self) -> Ints:
        """The first update meets unchanged weights, so its own forward pass gives its old log-probs."""
        if self._config.algorithm.old_logprobs == "sampler":
            return self.live_rows[:0]
        return self.live_rows[len(self._live[0]) if self._live and self._objective.passes == 1 else 0 :]

    def all(self, rate: float) -> list[Callable[[StopCheck], None]]:
        passes, numbers = range(self._objective.passes), range(len(self._minibatches))
        return [partial(self._update, pass_number, number, rate) for pass_number in passes for number in numbers]

    def _with_gradient(self, rows: Ints) -> Ints:
        algorithm, is_live = self._config.algorithm, np.ones(len(rows), bool)
        self._scope[rows] = np.arange(len(rows)) // (self._scope_rows or len(rows))
        if self._advantages is not None and not (algorithm.entropy_coef or algorithm.kl_coef):
            is_live = self._advantages[rows] != 0
            if self._objective.uses_statistics:  # A row without a gradient still counts in its scope's.
                is_live = np.isin(self._scope[rows], self._scope[rows][is_live])
        return rows[is_live & (self._step.index.output_length[rows] > 0)]

    def _update(self, pass_number: int, number: int, rate: float, pause: StopCheck) -> None:
        step, objective, algorithm = self._step, self._objective, self._config.algorithm
        rows, is_first = self._minibatches[number], pass_number == number == 0
        is_on_policy = is_first and algorithm.old_logprobs == "trainer"
        # On-policy, every ratio is 1, and any part of a scope has the statistics of the whole.
        needs_scopes = objective.uses_statistics and not is_on_policy
        share = step.share(step.plan(self._live[number], self._scope if needs_scopes else None))
        old, sampled = None, share.sampler_logprobs()
        if not is_on_policy:
            old = sampled if algorithm.old_logprobs == "sampler" else share.read(step.columns["old"])
        reference = share.read(step.columns["reference"]) if algorithm.kl_coef else None
        token_advantages = share.read(step.columns["advantages"]) if self._advantages is None else {}
        scopes = int(self._scope[rows[-1]]) + 1
        gathered = None
        if needs_scopes and old is not None and self._splits_a_scope(share):
            gathered = self._gather_statistics(share, old, scopes, pause)
            step.tally.add_once("train/extra_passes", 1)

        lengths = step.index.output_length[rows]
        horizon = algorithm.horizon or self._config.rollout.max_new_tokens
        kept = call_plugin("algorithm.objective", lambda: int(objective.kept_lengths(lengths).sum()))
        aggregate = Aggregator(algorithm.aggregation, len(rows), int(lengths.sum()), horizon, kept)

        def loss(batch: MicroBatch, logprobs: Tensor, entropy: Tensor) -> Tensor:
            if self._advantages is None:
                advantages = batch.pad(token_advantages)
            else:
                advantages = batch.per_row(self._advantages).to(logprobs)[:, None]
            inputs = LossInputs(
                mask=batch.mask,
                logprobs=logprobs,
                old_logprobs=logprobs.detach() if old is None else batch.pad(old),
                advantages=advantages.expand_as(logprobs),
                entropy=entropy,
                ref_logprobs=None if reference is None else batch.pad(reference),
                pass_number=pass_number,
            )
            if objective.uses_statistics:
                sums = self._scope_sums(batch, logprobs, inputs.old_logprobs, scopes) if gathered is None else gathered
                inputs = replace(inputs, statistics=sums[batch.per_row(self._scope)])
            if self._correction != "none":
                inputs = replace(inputs, weights=self._weights(inputs, batch.pad(sampled)))
            result = objective.total_loss(inputs, aggregate)
            step.tally.add("train/loss", result.loss / (len(self._minibatches) * objective.passes))
            step.tally.add("train/rows", len(batch.row_numbers))
            step.tally.add("train/tokens", batch.size)
            step.tally.add("train/row_tokens", int(step.index.input_length[batch.row_numbers].sum()))
            step.tally.add("train/flops", 3 * batch.flops)
            step.tally.add_token_metrics("train", result, batch.mask, step.tokens * objective.passes)
            if is_first:
                step.tally_gap(share, batch, logprobs)
            return result.loss

        step.tally.norms["train"].append(self._policy.update(share.batches, loss, rate, pause))

    def _weights(self, inputs: LossInputs, sampled: Tensor) -> Tensor:
        cap, mask = self._config.algorithm.correction_cap, inputs.mask
        weights, is_clipped = importance_weights(inputs.old_logprobs, sampled, mask, self._correction, cap)
        self._step.tally.add_mean("correction/weight", weights, mask)
        self._step.tally.add_mean("correction/clipped", is_clipped, mask)
        return weights

    def _splits_a_scope(self, share: LocalBatch) -> bool:
        scopes = [np.unique(self._scope[batch]).tolist() for batches in share.plan for batch in batches]
        return sum(map(len, scopes)) > len({scope for batch in scopes for scope in batch})

    def _scope_sums(self, batch: MicroBatch, logprobs: Tensor, old: Tensor, scopes: int) -> Tensor:
        by_row = self._objective.row_statistics(batch.mask, logprobs, old)
        return by_row.new_zeros(scopes, *by_row.shape[1:]).index_add_(0, batch.per_row(self._scope), by_row)

    def _gather_statistics(
        self, share: LocalBatch, old: dict[int, Floats], scopes: int, pause: StopCheck
    ) -> Tensor | None:
        """A gradient-free pass, for scopes that no one micro-batch holds."""
        sums: list[Tensor] = []
        failures: list[MegarlError] = []

        def add_sums(batch: MicroBatch, logprobs: Tensor) -> None:
            try:
                with errors_attributed_to("algorithm.objective"):
                    sums.append(self._scope_sums(batch, logprobs, batch.pad(old), scopes))
            except MegarlError as error:  # The pass goes on, or the other ranks would wait for this one.
                failures.append(error)

        def raise_failure() -> None:
            if failures:
                raise failures[0]

        self._policy.passes.forward(share.batches, add_sums, pause)
        run_on_all_ranks(raise_failure)
        if not is_last_stage():
            return None
        total = torch.stack(sums).sum(0)
        dist.all_reduce(total, group=parallel_state.get_data_parallel_group())
        return total
