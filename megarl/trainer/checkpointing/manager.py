"""Deciding when checkpoints, snapshots and the final model are written."""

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
from megarl.trainer.checkpointing.writers import export_hf, store_model_files
from megarl.trainer.collectives import run_on_rank_zero, wait_for_rank_zero
from megarl.trainer.trainer import Trainer


class CheckpointManager:
    """Writes a run's checkpoints and Hugging Face exports, and deletes old checkpoints.

    Every rank must call each method. Only rank 0 reads the clock and the folder, so that all ranks decide alike.
    """

    def __init__(
        self, job: Job, trainer: Trainer, activate_trainer: Callable[[], None], report: Callable[[Event], None]
    ) -> None:
        """`activate_trainer` is called before each write, to bring offloaded weights back to the device."""
        self._activate_trainer = activate_trainer
        self._job, self._trainer, self._report, self._config = job, trainer, report, job.config.checkpoint
        self._saved_at, self._saved_step = time.monotonic(), job.state.step
        self._retention = Retention(job.folder, self._config, report)

    def prepare_folder(self, total_steps: int) -> None:
        """Set aside whatever the run's folder holds past the resumed step, and record the config and tokenizer."""
        job, step = self._job, self._job.state.step
        is_finished = job.resume is not None and step >= total_steps
        config_yaml = run_on_rank_zero(self._finished_config) if is_finished else to_yaml(job.config)
        if aside := run_on_rank_zero(lambda: job.folder.rewind(step or None, config_yaml)):
            self._report(Notice(f"what the folder held past step {step} is now in {aside}"))
        if job.resume:  # The launcher has verified this checkpoint.
            run_on_rank_zero(lambda: self._retention.mark_intact(self._checkpoint(step)))
        store_model_files(job)

    def save_if_due(self, state: RunState, total_steps: int) -> None:
        """Write a checkpoint and a Hugging Face snapshot of the last finished step, each if the config asks for one."""
        step, every = state.step, self._config.hf_every
        if step and step == self._saved_step:
            run_on_rank_zero(lambda: self._record_late_metrics(step))
        elif wait_for_rank_zero(lambda: self._is_due(step, total_steps)):
            self.save(state)
        snapshot = self._job.folder.snapshots / step_name(step)
        if step and every and step % every == 0 and not run_on_rank_zero(snapshot.exists):
            self._export(snapshot)

    def _export(self, path: Path) -> None:
        self._activate_trainer()
        export_hf(self._job, self._trainer.policy.model, path)

    def export_final(self, step: int) -> None:
        """Export the policy to hf/, unless that already holds this step from an earlier launch."""
        folder, text = self._job.folder, f"{step}\n"

        def is_current() -> bool:
            return folder.hf.exists() and folder.hf_step.is_file() and folder.hf_step.read_bytes() == text.encode()

        def record_step() -> None:
            with atomic_write(folder.hf_step) as file:
                file.write(text)

        if step > self._job.state.step or not run_on_rank_zero(is_current):
            run_on_rank_zero(lambda: folder.hf_step.unlink(missing_ok=True))
            self._export(folder.hf)
            run_on_rank_zero(record_step)

    def save(self, state: RunState) -> None:
        """Write a checkpoint of the last finished step unless it has one, and delete those that are not kept."""
        if state.step > self._saved_step:
            path = self._checkpoint(state.step)
            self._activate_trainer()
            metrics = run_on_rank_zero(lambda: self._job.folder.metrics.line(state.step))
            save_checkpoint(self._job, self._trainer, state, metrics, path)
            self._saved_at, self._saved_step = time.monotonic(), state.step
            self._report(Notice(f"saved {path}"))
            run_on_rank_zero(lambda: self._retention.mark_intact(path))
            wait_for_rank_zero(self._retention.prune)  # It may have to verify an older checkpoint.

    def _checkpoint(self, step: int) -> Path:
        return self._job.folder.checkpoints / step_name(step)

    def _finished_config(self) -> str:
        """Tell the user that no step is left, and return as YAML the config that the run was trained with.

        That config stays in config.yaml, whatever this launch's settings are.
        """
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
        """Update a checkpoint's metrics, since a step that was saved at a stop is evaluated only after resuming."""
        with contextlib.suppress(DamagedCheckpoint):  # A damaged checkpoint is never chosen as the best.
            record_metrics(self._checkpoint(step), self._job.folder.metrics.line(step))

    def _is_due(self, step: int, total_steps: int) -> bool:
        run = self._job.config.run
        return bool(
            (run.save_every and step % run.save_every == 0)
            or (run.save_minutes and time.monotonic() - self._saved_at >= 60 * run.save_minutes)
            or (step == total_steps and self._config.final)
            or self._retention.is_best(step)
        )
