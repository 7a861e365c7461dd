"""When checkpoints, snapshots and the final model are written."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from megarl.checkpoint.manifest import DamagedCheckpoint, read_manifest, record_metrics
from megarl.config.show import differences, to_yaml, tree_to_yaml
from megarl.core.files import atomic_write, step_name
from megarl.core.records import Event, Notice
from megarl.planning.job import Job, RunState
from megarl.trainer.checkpointing.retention import Retention
from megarl.trainer.checkpointing.save_load import save_checkpoint
from megarl.trainer.checkpointing.writers import export_hf, keep_companions
from megarl.trainer.collectives import run_on_rank_zero, wait_for_rank_zero
from megarl.trainer.trainer import Trainer


class CheckpointManager:
    """Every rank calls each method. Rank 0 alone reads the clock and the folder, so that all agree."""

    def __init__(
        self, job: Job, trainer: Trainer, activate_trainer: Callable[[], None], report: Callable[[Event], None]
    ) -> None:
        self._activate_trainer = activate_trainer
        self._job, self._trainer, self._report, self._config = job, trainer, report, job.config.checkpoint
        self._saved_at, self._saved_step = time.monotonic(), job.state.step
        self._retention = Retention(job.folder, self._config, report)

    def begin(self, steps: int) -> None:
        """Take over the run's folder: set aside what came after the checkpoint, and record the config."""
        job, step = self._job, self._job.state.step
        is_finished = job.resume is not None and step >= steps
        config_yaml = run_on_rank_zero(self._finished_config) if is_finished else to_yaml(job.config)
        if aside := run_on_rank_zero(lambda: job.folder.rewind(step or None, config_yaml)):
            self._report(Notice(f"what the folder held past step {step} is now in {aside}"))
        if job.resume:
            run_on_rank_zero(lambda: self._retention.trust(self._checkpoint(step)))  # The launcher has verified it.
        keep_companions(job)

    def save_if_due(self, state: RunState, steps: int) -> None:
        step, every = state.step, self._config.hf_every
        if step and step == self._saved_step:
            run_on_rank_zero(lambda: self._record_late_metrics(step))
        elif wait_for_rank_zero(lambda: self._is_due(step, steps)):
            self.save(state)
        snapshot = self._job.folder.snapshots / step_name(step)
        if step and every and step % every == 0 and not run_on_rank_zero(snapshot.exists):
            self.export(snapshot)

    def export(self, path: Path) -> None:
        self._activate_trainer()
        export_hf(self._job, self._trainer.policy.model, path)

    def export_final(self, step: int) -> None:
        """Write hf/, unless the run had finished before this process began and has it already."""
        folder, text = self._job.folder, f"{step}\n"

        def is_current() -> bool:
            return folder.hf.exists() and folder.hf_step.is_file() and folder.hf_step.read_bytes() == text.encode()

        def mark() -> None:
            with atomic_write(folder.hf_step) as file:
                file.write(text)

        if step > self._job.state.step or not run_on_rank_zero(is_current):
            run_on_rank_zero(lambda: folder.hf_step.unlink(missing_ok=True))
            self.export(folder.hf)
            run_on_rank_zero(mark)

    def save(self, state: RunState) -> None:
        if state.step > self._saved_step:
            path = self._checkpoint(state.step)
            self._activate_trainer()
            metrics = run_on_rank_zero(lambda: self._job.folder.metrics.line(state.step))
            save_checkpoint(self._job, self._trainer, state, metrics, path)
            self._saved_at, self._saved_step = time.monotonic(), state.step
            self._report(Notice(f"saved {path}"))
            run_on_rank_zero(lambda: self._retention.trust(path))
            wait_for_rank_zero(self._retention.prune)  # It may have to verify an older checkpoint.

    def _checkpoint(self, step: int) -> Path:
        return self._job.folder.checkpoints / step_name(step)

    def _finished_config(self) -> str:
        """The settings that trained a run with no step left, which stay on record whatever this command says."""
        step = self._job.state.step
        trained_with = (read_manifest(self._checkpoint(step)) or {})["config"]
        text = (
            f"nothing is left to train: the run finished at step {step}. To extend it, raise run.steps or run.epochs."
        )
        if changed := differences(trained_with, self._job.config):
            text += f" The model was not trained with the new {', '.join(changed)}, and config.yaml keeps the old."
        self._report(Notice(text, warning=bool(changed)))
        return tree_to_yaml(trained_with)

    def _record_late_metrics(self, step: int) -> None:
        """A step that a stop saved is evaluated when the run resumes."""
        with contextlib.suppress(DamagedCheckpoint):  # It is then never the best.
            record_metrics(self._checkpoint(step), self._job.folder.metrics.line(step))

    def _is_due(self, step: int, steps: int) -> bool:
        run = self._job.config.run
        return bool(
            (run.save_every and step % run.save_every == 0)
            or (run.save_minutes and time.monotonic() - self._saved_at >= 60 * run.save_minutes)
            or (step == steps and self._config.final)
            or self._retention.is_best(step)
        )
