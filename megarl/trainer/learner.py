"""A model that is trained: the policy, or the critic."""

import math
from collections.abc import Sequence
from dataclasses import replace

from megarl.config.schema import OptimConfig
from megarl.core.errors import RunError
from megarl.planning.job import OptimizerProgress
from megarl.trainer.batching.microbatch import LazyBatch
from megarl.trainer.guarded_loss import GuardedLoss
from megarl.trainer.model_runner import Loss, ModelRunner, StopCheck
from megarl.trainer.optimizer import Optimizer


class Learner:
    def __init__(self, name: str, passes: ModelRunner, config: OptimConfig, offload: bool, overlap: bool) -> None:
        self.name, self.passes, self.config, self.model = name, passes, config, passes.model
        self.optimizer = Optimizer(self.model, config, offload, overlap)
        self.progress = OptimizerProgress()

    def update(self, batches: Sequence[LazyBatch], loss: Loss, rate: float, pause: StopCheck) -> float:
        """One optimizer step. Returns the gradient's norm; if that is not finite, the step was skipped."""
        self.optimizer.zero_grad()
        guarded = GuardedLoss("algorithm.objective" if self.name == "policy" else "The critic's loss", loss)
        self.passes.backward(self.optimizer.modules, batches, guarded, pause)
        guarded.check()
        norm = self.optimizer.step(rate)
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
