"""Loading this rank's part of the policy, the critic and the frozen scoring models."""

from dataclasses import replace

import torch
from megatron.core import parallel_state

from megarl.checkpoint.loading import add_adapters, load_model, load_whole
from megarl.checkpoint.megatron_files import MegatronReader
from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.schema import OptimConfig
from megarl.core.seeds import derive_seed
from megarl.models.kernels import Kernels
from megarl.models.layout import Layout
from megarl.models.megatron_model import Model
from megarl.planning.hardware import head_chunk
from megarl.planning.job import Job
from megarl.planning.scoring_models import ScoringModelSpec, scoring_kernels
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.head import Head
from megarl.trainer.learner import Learner
from megarl.trainer.logit_kernels import TORCH_KERNELS, compiled_kernels
from megarl.trainer.model_runner import ModelRunner
from megarl.trainer.scoring_models import FrozenModel
from megarl.trainer.stop_poller import StopPoller


class ModelLoader:
    """Builds a job's models on this rank's device. Every rank must make the same calls."""

    def __init__(self, job: Job, device: torch.device, stop_poller: StopPoller | None) -> None:
        self._job, self._device, self._stop_poller = job, device, stop_poller

    def load_policy(self, entropy_grad: bool) -> Learner:
        """Load the policy from model.path, or from the checkpoint that the run resumes."""
        job = self._job
        model = self._load_trained("policy", job.resume.folder if job.resume else None)
        runner = ModelRunner(model, self._head(model), entropy_grad, self._stop_poller)
        return self._learner("policy", runner, job.config.optim, loss_name="algorithm.objective")

    def load_critic(self) -> Learner:
        """Load the checkpoint's critic, or start one from model.path with a random value head."""
        job, config, optim = self._job, self._job.config, self._job.config.optim
        checkpoint = job.resume.folder.critic() if job.resume else None
        model = self._load_trained("critic", checkpoint, derive_seed(config.run.seed, "value head"))
        # The critic follows the policy's schedule, scaled to its own learning rate.
        min_lr = optim.min_lr * config.critic.lr / optim.lr if optim.lr else 0.0
        critic_optim = replace(optim, lr=config.critic.lr, min_lr=min_lr)
        runner = ModelRunner(model, head=None, stop_poller=self._stop_poller)
        return self._learner("critic", runner, critic_optim, loss_name="The critic's loss")

    def load_scoring_model(self, spec: ScoringModelSpec) -> FrozenModel:
        """Load a reference policy or a teacher."""
        job = self._job
        kernels = scoring_kernels(spec, job.config, job.machines[0], job.kernels)
        model = self._load(job.frozen_models[spec.name] if spec.path else job.model, spec.layout, kernels)
        return FrozenModel(spec, ModelRunner(model, self._head(model), stop_poller=self._stop_poller))

    def _load_trained(self, name: str, checkpoint: ModelFolder | None, value_head_seed: int | None = None) -> Model:
        job = self._job
        if not (lora := job.lora):
            return self._load(checkpoint or job.model, job.layout, job.kernels, None if checkpoint else value_head_seed)
        base = self._load(job.model.base, job.layout, job.kernels, value_head_seed)

        def load_adapters() -> Model:
            model = add_adapters(base, lora, job.model, derive_seed(job.config.run.seed, "adapters", name))
            if checkpoint:
                load_whole(MegatronReader(checkpoint.path, checkpoint.architecture, lora), model.parameters())
            return model

        return run_on_all_ranks(load_adapters)

    def _load(self, folder: ModelFolder, layout: Layout, kernels: Kernels, value_head_seed: int | None = None) -> Model:
        dtype, recompute = getattr(torch, self._job.dtype), self._job.config.train.recompute == "full"
        return run_on_all_ranks(
            lambda: load_model(folder, layout, dtype, self._device, recompute, value_head_seed, kernels)
        )

    def _head(self, model: Model) -> Head:
        job = self._job
        return Head(
            vocabulary=model.architecture.vocabulary,
            temperature=job.loss_temperature,
            chunk=head_chunk(job.config, job.on_gpu),
            group=parallel_state.get_tensor_model_parallel_group(),
            kernels=compiled_kernels() if job.kernels.compiled_head else TORCH_KERNELS,
        )

    def _learner(self, name: str, runner: ModelRunner, optim: OptimConfig, loss_name: str) -> Learner:
        config = self._job.config
        overlap = self._job.on_gpu if config.parallel.overlap == "auto" else config.parallel.overlap
        return Learner(name, runner, optim, config.train.offload_optimizer, overlap, loss_name)
