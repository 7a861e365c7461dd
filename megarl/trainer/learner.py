"""A trained model, the policy or the critic, together with its optimizer."""

import math
from dataclasses import replace

from megarl.config.schema import OptimConfig
from megarl.core.errors import RunError
from megarl.planning.job import OptimizerProgress
from megarl.trainer.batching.loader import MicroBatchLoader
from megarl.trainer.guarded_loss import GuardedLoss
from megarl.trainer.model_runner import Loss, ModelRunner
from megarl.trainer.optimizer import Optimizer


class Learner:
    """Takes optimizer steps on one model, and counts them."""

    def __init__(
        self, name: str, runner: ModelRunner, config: OptimConfig, offload: bool, overlap: bool, loss_name: str
    ) -> None:
        """`name` is the model's key in a checkpoint. `loss_name` is what an error in its loss is attributed to."""
        self.name, self.runner, self.config, self.model = name, runner, config, runner.model
        self.optimizer = Optimizer(self.model, config, offload, overlap)
        self.progress = OptimizerProgress()
        self._loss_name = loss_name

    def update(self, microbatches: MicroBatchLoader, loss: Loss, lr: float) -> float:
        """Accumulate gradients over the micro-batches, take one optimizer step, and return the gradient norm.

        The step is skipped if the norm is not finite. Too many skipped steps in a row end the run.
        """
        self.optimizer.zero_grad()
        guarded = GuardedLoss(self._loss_name, loss)
        self.runner.backward(self.optimizer.modules, microbatches, guarded)
        guarded.check()
        norm = self.optimizer.step(lr)
        if math.isfinite(norm):
            self.progress = OptimizerProgress(self.progress.updates + 1)
            return norm
        self.progress = replace(self.progress, skipped=self.progress.skipped + 1)
        if self.progress.skipped >= self.config.max_skipped:
            raise RunError(
                f"The {self.name}'s gradient was not finite in {self.progress.skipped} updates in a row. "
                "Look for extreme rewards, or lower the learning rate and resume."
            )
        return norm
