"""This rank's models, and what one rollout makes them do."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from megatron.core import parallel_state

from megarl.algorithms.advantages.group_relative import row_advantages
from megarl.algorithms.methods import make_estimator, make_objective
from megarl.algorithms.schedule import learning_rate, with_scheduled_clip
from megarl.checkpoint.loading import load_model
from megarl.checkpoint.model_folder import ModelFolder
from megarl.core.records import Floats, Metrics, Rollout
from megarl.core.seeds import derive_seed
from megarl.models.kernels import Kernels
from megarl.models.megatron_model import Model
from megarl.planning.hardware import head_chunk
from megarl.planning.job import Job
from megarl.trainer.collectives import call_plugin, run_on_all_ranks
from megarl.trainer.critic_updates import CriticUpdates
from megarl.trainer.head import Head
from megarl.trainer.learner import Learner
from megarl.trainer.model_runner import ModelRunner, StopCheck
from megarl.trainer.offload import Offloaded
from megarl.trainer.policy_updates import PolicyUpdates
from megarl.trainer.step import Step


@dataclass(frozen=True)
class Work:
    updates: list[Callable[[StopCheck], None]]  # Each is one optimizer step.
    metrics: Callable[[], Metrics]  # Once they are done.


class Trainer:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._config = config = job.config
        algorithm, train, optim = config.algorithm, config.train, config.optim
        self._objective = call_plugin("algorithm.objective", lambda: make_objective(algorithm))
        self._estimator = call_plugin("algorithm.advantage", lambda: make_estimator(algorithm))
        group = parallel_state.get_tensor_model_parallel_group()
        chunk, has_mixed_matmul = head_chunk(config, job.on_gpu), job.machines[0].capability >= (8, 0)
        head = Head(job.model.architecture.vocabulary, config.rollout.temperature, chunk, group, has_mixed_matmul)
        overlap = job.on_gpu if config.parallel.overlap == "auto" else config.parallel.overlap

        def load(folder: ModelFolder, seed: int | None = None, kernels: Kernels = job.kernels) -> Model:
            dtype, recompute = getattr(torch, job.dtype), train.recompute == "full"
            return run_on_all_ranks(lambda: load_model(folder, job.layout, dtype, device, recompute, seed, kernels))

        self._reference, self._critic, idle = None, None, list[torch.Tensor]()
        if algorithm.kl_coef or algorithm.kl_reward:
            self._reference = ModelRunner(load(job.model, kernels=replace(job.kernels, fused_accumulation=False)), head)
            weights = [parameter for _, parameter in self._reference.model.parameters()]
            self._reference_weights = Offloaded(weights if train.offload_reference else [])
            idle += [] if train.offload_reference else weights
        passes = ModelRunner(load(job.resume.folder if job.resume else job.model), head, bool(algorithm.entropy_coef))
        self.policy = Learner("policy", passes, optim, train.offload_optimizer, overlap)
        if algorithm.advantage == "gae":
            seed = derive_seed(config.run.seed, "value head")
            model = load(job.resume.folder.critic()) if job.resume else load(job.model, seed)
            floor = optim.min_lr * config.critic.lr / optim.lr if optim.lr else 0.0
            critic_optim = replace(optim, lr=config.critic.lr, min_lr=floor)
            self._critic = Learner("critic", ModelRunner(model, None), critic_optim, train.offload_optimizer, overlap)
            idle += [parameter for _, parameter in model.parameters()]
        self.learners = [self.policy, self._critic] if self._critic else [self.policy]
        self._weights, self._state = Offloaded([]), Offloaded([])
        if job.placement.is_shared:  # The policy's weights leave last, since the push reads them.
            self._weights = Offloaded((parameter for _, parameter in passes.model.parameters()), starts_away=False)
            idle += [tensor for learner in self.learners for tensor in learner.optimizer.resident]
            gradients = (tensor for learner in self.learners for tensor in learner.optimizer.gradients)
            self._state = Offloaded(idle, gradients, starts_away=False)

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

    def annotate(self, rollout: Rollout, number: int, steps: int, pause: StopCheck) -> Work:
        """Run the gradient-free passes that step `number` cannot do without. No weight changes yet."""
        config, algorithm = self._config, self._config.algorithm
        step = Step(rollout, self.policy.model, config.train)
        advantages = call_plugin(
            "algorithm.advantage", lambda: self._estimator and row_advantages(step.index, self._estimator, algorithm)
        )
        self._objective.config = with_scheduled_clip(algorithm, number, steps)
        policy = PolicyUpdates(step, self.policy, self._objective, config, advantages)

        rows = step.nonempty if algorithm.kl_reward and algorithm.old_logprobs == "trainer" else policy.rows_needing_old
        if rollout.has_logprobs and not len(policy.live_rows):
            rows = step.nonempty[:1]  # Otherwise nothing in this step would check the sampler.
        old = step.compute("old", self.policy.passes, step.share(step.plan(rows)), pause)
        live = step.share(step.plan(policy.live_rows if self._reference or self._critic else rows[:0]))
        divergences: dict[int, Floats] = {}
        if self._reference:
            with self._reference_weights.on_device(changes=False):
                reference = step.compute("reference", self._reference, live, pause)
            if algorithm.kl_reward:  # All rows are live then, so both passes had the same plan.
                old = live.sampler_logprobs() if algorithm.old_logprobs == "sampler" else old
                divergences = {row: old[row] - reference[row] for row in reference}

        rate = learning_rate(config.optim, number, steps)
        updates = policy.all(rate)
        if self._critic:
            critic = CriticUpdates(step, self._critic, config)
            critic.estimate(live, divergences, pause)
            updates = critic.all(learning_rate(self._critic.config, number, steps)) + updates
        return Work(
            updates, lambda: step.tally.combine() | {"train/lr": rate, "train/updates": self.policy.progress.updates}
        )
