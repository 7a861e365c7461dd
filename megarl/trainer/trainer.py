"""The trainer: this rank's part of every model, and the passes and updates that a rollout takes."""

from dataclasses import dataclass

import torch

from megarl.algorithms.advantages.interface import row_advantages
from megarl.algorithms.methods import make_estimator, make_objective
from megarl.algorithms.schedule import learning_rate, with_scheduled_clip
from megarl.config.plugin_settings import with_declared_defaults
from megarl.core.records import Floats, Metrics, Rollout
from megarl.planning.job import Job
from megarl.planning.scoring_models import REFERENCE, scoring_model_specs
from megarl.trainer.collectives import all_reduce, call_plugin
from megarl.trainer.critic_updates import CriticUpdates
from megarl.trainer.loading import ModelLoader
from megarl.trainer.offload import Offloaded
from megarl.trainer.per_token_store import PerTokenStore
from megarl.trainer.policy_updates import Annotations, PolicyUpdates
from megarl.trainer.scoring_models import BaseOfPolicy, ScoringModel, ServedTeacher
from megarl.trainer.step_data import LocalBatch, MiniBatch, StepData
from megarl.trainer.stop_poller import StopPoller


@dataclass(frozen=True)
class AnnotatedRollout:
    """A rollout that is ready to be trained on, one mini-batch at a time."""

    data: StepData
    annotations: Annotations
    policy: PolicyUpdates
    lr: float
    logged: Metrics  # By the advantage function.
    critic: CriticUpdates | None = None
    critic_lr: float = 0.0

    @property
    def minibatches(self) -> list[MiniBatch]:
        """One entry for each optimizer step, in order. A critic's come first."""
        return (self.critic.minibatches if self.critic else []) + self.policy.minibatches


class Trainer:
    """Holds the policy, and whichever critic and frozen models the objective and the advantage estimator need.

    A step is `annotate`, then `update` for each mini-batch, then `metrics`. Every rank must make the same calls.
    """

    def __init__(self, job: Job, device: torch.device, stop_poller: StopPoller | None = None) -> None:
        self._config, algorithm = job.config, job.config.algorithm
        self._budget = job.token_budget
        self._objective = call_plugin("algorithm.objective", lambda: make_objective(algorithm))
        self._estimator = call_plugin("algorithm.advantage", lambda: make_estimator(algorithm))
        needs = job.config.needs(self._objective.needs)

        loader = ModelLoader(job, device, stop_poller)
        specs = scoring_model_specs(job.config, job.model.architecture, job.layout)
        self._scoring_models: list[ScoringModel] = [loader.load_scoring_model(spec) for spec in specs]
        self.policy = loader.load_policy(needs.entropy_gradient)
        if job.lora and algorithm.has_reference and not job.config.reference.path:
            self._scoring_models.append(BaseOfPolicy(self.policy.runner))
        if job.config.teacher.url:
            self._scoring_models.append(ServedTeacher(job.config))
        self._critic = loader.load_critic() if needs.critic else None
        self.learners = [self.policy, self._critic] if self._critic else [self.policy]

        self._weights, self._state = Offloaded([]), Offloaded([])
        if job.placement.is_shared:
            self._allocate_host_copies()

    def annotate(self, rollout: Rollout, step: int, total_steps: int) -> AnnotatedRollout:
        """Compute the advantages, old log-probs, scoring models' log-probs and values that the updates need.

        No weight changes. `step` counts from 1, and sets the learning rate and the clip range.
        """
        config, data = self._config, StepData(rollout, self.policy.model, self._config.train, self._budget)
        algorithm = with_declared_defaults(config.algorithm, self._objective)
        self._objective.config = with_scheduled_clip(algorithm, step, total_steps)
        lr = learning_rate(config.optim, step, total_steps)
        advantages, logged = self._row_advantages(rollout)
        policy = PolicyUpdates(data, self.policy, self._objective, config, advantages)
        old_logprobs = self._old_logprobs(data, policy)

        has_further_models = bool(self._scoring_models or self._critic)
        local = data.distribute(policy.trained_rows if has_further_models else policy.trained_rows[:0])
        outputs = {model.name: model.score(data, local) for model in self._scoring_models}
        if self._critic is None:
            assert advantages is not None
            return AnnotatedRollout(data, Annotations(old_logprobs, advantages, outputs), policy, lr, logged)

        token_kl = self._token_kl(local, old_logprobs, outputs[REFERENCE]) if config.algorithm.kl_reward else {}
        critic = CriticUpdates(data, self._critic, config, local, token_kl)
        annotations = Annotations(old_logprobs, critic.advantages, outputs | {"values": critic.values})
        critic_lr = learning_rate(self._critic.config, step, total_steps)
        return AnnotatedRollout(data, annotations, policy, lr, logged, critic, critic_lr)

    def update(self, rollout: AnnotatedRollout, minibatch: MiniBatch) -> None:
        """Take one optimizer step, of the policy or of the critic."""
        if rollout.critic and minibatch.is_for_critic:
            rollout.critic.update(minibatch, rollout.critic_lr)
        else:
            rollout.policy.update(minibatch, rollout.annotations, rollout.lr)

    def metrics(self, rollout: AnnotatedRollout) -> Metrics:
        """Return the training metrics of a rollout whose updates are done."""
        own = {"train/lr": rollout.lr, "train/updates": self.policy.progress.updates}
        return rollout.logged | rollout.data.metrics.combine() | own

    def negative_log_likelihood(self, rows: Rollout) -> float:
        """Return the policy's mean loss over the output tokens of held-out rows."""
        data = StepData(rows, self.policy.model, self._config.train, self._budget)
        logprobs = data.forward(self.policy.runner, data.distribute(data.nonempty_rows)).local_values.values()
        # Ranks that hold the same rows add to the sum and to the count alike.
        total, tokens = all_reduce([sum(own.sum(dtype=float) for own in logprobs), sum(map(len, logprobs))])
        return -total / tokens

    @property
    def offloaded(self) -> list[Offloaded]:
        """Every set of tensors through which trained weights or optimizer state move to the host."""
        return [self._weights, self._state, *(learner.optimizer.offloaded for learner in self.learners)]

    def offload_state(self) -> None:
        """Move everything but the policy's weights to the host, if engines share the device."""
        self._state.offload()

    def reload_state(self) -> None:
        """Move back what `offload_state` moved."""
        self._state.reload()

    def offload_weights(self) -> None:
        """Move the policy's weights to the host, if engines share the device."""
        self._weights.offload()

    def reload_weights(self) -> None:
        """Move the policy's weights back to the device."""
        self._weights.reload()

    def revert_to_offloaded(self) -> None:
        """Discard every change since the last offload, whose copies the host still holds."""
        for offloaded in (self._state, self._weights):
            offloaded.offload(changed=False)
            offloaded.reload()

    def _row_advantages(self, rollout: Rollout) -> tuple[Floats | None, Metrics]:
        """Return each row's advantage, or None if a critic will give each token its own, and what was logged."""
        if (estimator := self._estimator) is None:
            return None, {}
        algorithm = with_declared_defaults(self._config.algorithm, estimator)
        return call_plugin("algorithm.advantage", lambda: row_advantages(rollout.index, estimator, algorithm))

    def _old_logprobs(self, data: StepData, policy: PolicyUpdates) -> PerTokenStore:
        """Run the unchanged policy on the rows whose log-probs the updates or the advantages will read."""
        rows = policy.rows_needing_old_logprobs
        if self._config.algorithm.kl_reward and self._config.algorithm.old_logprobs == "trainer":
            rows = data.nonempty_rows
        if data.rollout.has_logprobs and not len(policy.trained_rows):
            rows = data.nonempty_rows[:1]  # Otherwise this step would never compare the sampler with the trainer.
        return data.forward(self.policy.runner, data.distribute(rows), record_gap=True)

    def _token_kl(self, local: LocalBatch, old_logprobs: PerTokenStore, reference: PerTokenStore) -> dict[int, Floats]:
        """Return each token's old log-prob minus its reference log-prob, for this rank's rows."""
        # No row is dropped with a critic, so the two passes gave this rank the same rows.
        is_from_sampler = self._config.algorithm.old_logprobs == "sampler"
        old = local.sampler_logprobs if is_from_sampler else old_logprobs.local_values
        return {row: old[row] - logprobs for row, logprobs in reference.local_values.items()}

    def _allocate_host_copies(self) -> None:
        """Prepare for offloading. The policy's weights are kept apart, since the weight sync reads them last."""
        self._weights = Offloaded(self.policy.model.tensors(), offload_now=False)
        state = [tensor for model in self._scoring_models for tensor in model.resident]
        if self._critic:
            state += self._critic.model.tensors()
        state += [tensor for learner in self.learners for tensor in learner.optimizer.resident]
        gradients = [tensor for learner in self.learners for tensor in learner.optimizer.gradients]
        self._state = Offloaded(state, scratch=gradients, offload_now=False)
