"""The training loop: sample, score, update, sync, log, evaluate, save.

Every rank runs it, for every algorithm and launcher. Stop requests, lost servers and saving after an error are handled
by the wrappers that `run.py` puts around it and around its parts.
"""

from dataclasses import dataclass, replace

import torch

from megarl.config.tasks import has_held_out
from megarl.core.records import Metrics, Rollout
from megarl.core.seeds import derive_seed
from megarl.loop.interruptions import UpdateGuard
from megarl.loop.lost_servers import RestartingSource, RestartingWeightSync
from megarl.loop.progress import Progress
from megarl.loop.run_log import RunLog
from megarl.planning.job import Job
from megarl.tracking.stopwatch import Stopwatch
from megarl.trainer.checkpointing.manager import CheckpointManager
from megarl.trainer.efficiency import profiled
from megarl.trainer.trainer import Trainer


@dataclass(frozen=True)
class TrainingLoop:
    """Trains from the last finished step to the end of the run."""

    job: Job
    rollouts: RestartingSource
    trainer: Trainer
    weight_sync: RestartingWeightSync
    checkpoints: CheckpointManager
    update_guard: UpdateGuard
    progress: Progress
    log: RunLog

    def run(self) -> None:
        """Run the remaining steps, and export the trained model."""
        # A new run evaluates step 0 here. A resumed one does what its interruption left undone.
        if self._is_evaluation_due() and not self.log.has_evaluation(self.progress.step):
            self._evaluate()
        self._save()

        for step in range(self.progress.step + 1, self.progress.total_steps + 1):
            self._step(step)
            if self._is_evaluation_due():
                self._evaluate()
            self._save()

        self.progress.enter("export")
        self.checkpoints.export_final(self.progress.step)
        self.checkpoints.finish_write()

    def _step(self, step: int) -> None:
        """Sample a rollout, train on it, send the new weights to the engines, and log the step."""
        torch.manual_seed(derive_seed(self.job.config.run.seed, "step", step))
        clock = Stopwatch(self.progress.enter)
        with clock.phase("rollout"):
            rollout = self.rollouts.next(step)
        with clock.phase("handover"):
            self.weight_sync.activate_trainer()  # On shared GPUs, the engines give up their memory.
        with clock.phase("update"), profiled(self.job, step):
            metrics = self._train(step, rollout)
        with clock.phase("push"):
            self.weight_sync.push(step)
        self.log.step(rollout, metrics | clock.metrics() | {"rollout/restarts": self.weight_sync.restarts})
        self.weight_sync.check_push()
        self.log.check_failed_episodes(rollout)

    def _train(self, step: int, rollout: Rollout) -> Metrics:
        """Score the rollout's tokens, and take one optimizer step for each of its mini-batches."""
        annotated = self.trainer.annotate(rollout, step, self.progress.total_steps)
        for minibatch in self.update_guard.iterate(annotated.minibatches):
            self.trainer.update(annotated, minibatch)
        self.progress.finish_step(rollout, self.trainer.learners)
        return self.trainer.metrics(annotated)

    def _is_evaluation_due(self) -> bool:
        config, step = self.job.config, self.progress.step
        if not has_held_out(config):
            return False
        if step == 0:
            return config.eval.before
        return step == self.progress.total_steps or bool(config.eval.every and step % config.eval.every == 0)

    def _evaluate(self) -> None:
        self.progress.enter("evaluate")
        evaluation = self.rollouts.evaluate(self.progress.step)
        if evaluation.rows:
            evaluation = replace(
                evaluation, metrics={"eval/loss": self.trainer.negative_log_likelihood(evaluation.rows)}
            )
        self.log.evaluation(evaluation)

    def _save(self) -> None:
        self.progress.enter("save")
        self.checkpoints.save_if_due(self.progress.state, self.progress.total_steps)
