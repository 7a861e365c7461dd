"""The policy's optimizer steps on one rollout. The layout changes their speed and memory, never their result."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.correction import importance_weights
from megarl.algorithms.objectives.clipped import with_ratio_metrics
from megarl.algorithms.objectives.interface import LossInputs, Objective, TokenLoss
from megarl.config.schema import Config
from megarl.config.tasks import task_configs
from megarl.core.records import Floats, Ints
from megarl.planning.scoring_models import REFERENCE, TEACHER
from megarl.trainer.batching.fields import TokenField, read_row_field
from megarl.trainer.batching.microbatch import MicroBatch
from megarl.trainer.collectives import call_plugin
from megarl.trainer.learner import Learner
from megarl.trainer.per_token_store import PerTokenStore
from megarl.trainer.scope_statistics import ScopeStatistics
from megarl.trainer.step_data import LocalBatch, MiniBatch, StepData


@dataclass(frozen=True)
class Annotations:
    """What was computed on a rollout before any weight changed."""

    old_logprobs: PerTokenStore  # The policy's, for the rows that `rows_needing_old_logprobs` names.
    advantages: Floats | PerTokenStore  # One for each row or, from a critic, one for each token.
    outputs: dict[str, PerTokenStore]  # Each scoring model's log-probs under its name, and a critic's "values".


class PolicyUpdates:
    """Chooses the rows that the policy trains on, and runs its optimizer steps."""

    def __init__(
        self, data: StepData, policy: Learner, objective: Objective, config: Config, row_advantages: Floats | None
    ) -> None:
        """`row_advantages` is None if a critic gives each token its advantage. No row is dropped then."""
        self._data, self._policy, self._objective, self._config = data, policy, objective, config
        self._needs = config.needs(objective.needs)
        row_sets, self._passes = data.split(config.train.minibatch_rows), objective.passes * config.train.passes
        self.minibatches = [
            MiniBatch(rows, number, pass_number)
            for pass_number in range(self._passes)
            for number, rows in enumerate(row_sets)
        ]
        self._statistics = ScopeStatistics(objective, row_sets, len(data.index))
        self._trained = [self._rows_with_gradient(rows, row_advantages) for rows in row_sets]

    @property
    def trained_rows(self) -> Ints:
        """The rows that are run through the model. The others are dropped, but still count in denominators."""
        return np.concatenate([np.zeros(0, np.int64), *self._trained])

    @property
    def rows_needing_old_logprobs(self) -> Ints:
        """The rows whose old log-probs take a forward pass of their own.

        The first update runs on unchanged weights, so its own forward pass gives its old log-probs.
        """
        if not self._needs.old_logprobs or self._config.algorithm.old_logprobs == "sampler":
            return self.trained_rows[:0]
        skipped = len(self._trained[0]) if self._trained and self._passes == 1 else 0
        return self.trained_rows[skipped:]

    def update(self, minibatch: MiniBatch, annotations: Annotations, lr: float) -> None:
        """Take one optimizer step on a mini-batch."""
        data, objective, statistics = self._data, self._objective, self._statistics
        is_first = minibatch.pass_number == minibatch.number == 0
        is_on_policy = is_first and self._config.algorithm.old_logprobs == "trainer"
        # On-policy, every ratio is 1, so any part of a scope has the statistics of the whole.
        needs_whole_scopes = objective.uses_statistics and not is_on_policy
        local = data.distribute(self._trained[minibatch.number], statistics.scope_of if needs_whole_scopes else None)
        microbatches = data.microbatches(local, self._policy.model)

        old = None if is_on_policy or not self._needs.old_logprobs else self._old_logprobs(local, annotations)
        uses_reference = objective.needs.reference or self._config.algorithm.kl_coef
        reference = annotations.outputs[REFERENCE].fetch(local.plan) if uses_reference else None
        teacher = annotations.outputs[TEACHER].fetch(local.plan) if self._config.teacher.is_set else None
        stored = annotations.advantages
        advantages = stored.fetch(local.plan) if isinstance(stored, PerTokenStore) else stored
        fields = {name: self._field(name, local, annotations) for name in self._needs.fields}
        scope_totals = None
        if needs_whole_scopes and statistics.is_split(local.plan):
            scope_totals = statistics.sum_over_ranks(self._policy.runner, microbatches, minibatch, old)
            data.metrics.add_local("train/extra_passes", 1)
        aggregate = self._aggregator(minibatch)

        def loss(batch: MicroBatch, logprobs: Tensor, entropy: Tensor) -> Tensor:
            inputs = LossInputs(
                mask=batch.mask,
                logprobs=logprobs,
                old_logprobs=logprobs.detach() if old is None else batch.pad(old),
                advantages=_token_advantages(batch, advantages, logprobs),
                entropy=entropy,
                ref_logprobs=None if reference is None else batch.pad(reference),
                pass_number=minibatch.pass_number % objective.passes,
                fields={name: field.pad(batch) for name, field in fields.items()},
            )
            if teacher is not None:
                inputs = replace(inputs, advantages=inputs.advantages + self._teacher_term(inputs, batch.pad(teacher)))
            if objective.uses_statistics:
                inputs = replace(inputs, statistics=statistics.for_rows(batch, minibatch, inputs, scope_totals))
            if self._config.correction != "none":
                inputs = replace(inputs, weights=self._importance_weights(inputs, batch.pad(local.sampler_logprobs)))
            result = objective.total_loss(inputs, aggregate)
            self._record(batch, with_ratio_metrics(result, inputs, objective.config))
            if is_first:
                data.record_logprob_gap(local, batch, logprobs)
            return result.loss

        data.metrics.grad_norms["train"].append(self._policy.update(microbatches, loss, lr))

    def _rows_with_gradient(self, rows: Ints, advantages: Floats | None) -> Ints:
        """Drop a mini-batch's empty rows and, if the objective allows it, those whose advantage is 0."""
        is_kept = np.ones(len(rows), bool)
        if advantages is not None and not self._needs.all_rows:
            is_kept = advantages[rows] != 0
            if self._objective.uses_statistics:  # A row without a gradient still counts in its scope's statistics.
                scopes = self._statistics.scope_of[rows]
                is_kept = np.isin(scopes, scopes[is_kept])
        return rows[is_kept & (self._data.index.output_length[rows] > 0)]

    def _old_logprobs(self, local: LocalBatch, annotations: Annotations) -> dict[int, Floats]:
        if self._config.algorithm.old_logprobs == "sampler":
            return local.sampler_logprobs
        return annotations.old_logprobs.fetch(local.plan)

    def _field(self, name: str, local: LocalBatch, annotations: Annotations) -> TokenField:
        """Return the model output with this name or, if there is none, the rows' own field."""
        if name in annotations.outputs:
            return TokenField(annotations.outputs[name].fetch(local.plan))
        return read_row_field(name, local.rows)

    def _aggregator(self, minibatch: MiniBatch) -> Aggregator:
        """Return the aggregator with the whole mini-batch's denominators, which count dropped rows too."""
        algorithm, lengths = self._config.algorithm, self._data.index.output_length[minibatch.rows]
        horizon = algorithm.horizon or max(task.rollout.max_new_tokens for task in task_configs(self._config))
        kept = call_plugin("algorithm.objective", lambda: int(self._objective.kept_lengths(lengths).sum()))
        return Aggregator(algorithm.aggregation, len(lengths), int(lengths.sum()), horizon, kept)

    def _teacher_term(self, inputs: LossInputs, teacher_logprobs: Tensor) -> Tensor:
        """Return and record what the teacher adds to the advantages, [rows, longest response]."""
        divergence = inputs.old_logprobs - teacher_logprobs
        self._data.metrics.add_mean("train/teacher_kl", divergence, inputs.mask)
        return -self._config.teacher.coef * divergence

    def _importance_weights(self, inputs: LossInputs, sampler_logprobs: Tensor) -> Tensor:
        """Return and record the weights that correct for the sampler's policy, [rows, longest response]."""
        kind, cap, mask = self._config.correction, self._config.algorithm.correction_cap, inputs.mask
        weights, is_clipped = importance_weights(inputs.old_logprobs, sampler_logprobs, mask, kind, cap)
        self._data.metrics.add_mean("correction/weight", weights, mask)
        self._data.metrics.add_mean("correction/clipped", is_clipped, mask)
        return weights

    def _record(self, batch: MicroBatch, result: TokenLoss) -> None:
        data, metrics = self._data, self._data.metrics
        metrics.add("train/loss", result.loss / len(self.minibatches))
        metrics.add("train/rows", len(batch.row_numbers))
        metrics.add("train/tokens", batch.size)
        metrics.add("train/row_tokens", int(data.index.input_length[batch.row_numbers].sum()))
        # The backward pass costs twice the forward pass, and half of that is for gradients that frozen weights lack.
        metrics.add("train/flops", (2 if self._config.lora.rank else 3) * batch.flops)
        metrics.add_token_metrics("train", result, batch.mask, data.output_tokens * self._passes)


def _token_advantages(batch: MicroBatch, advantages: Floats | dict[int, Floats], logprobs: Tensor) -> Tensor:
    """Return [rows, longest response], from each row's array of advantages or from its single one."""
    if isinstance(advantages, dict):
        return batch.pad(advantages)
    return batch.per_row(advantages).to(logprobs)[:, None].expand_as(logprobs)
