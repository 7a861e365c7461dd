"""Deciding when checkpoints, snapshots and the final model are written."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

from megarl.checkpoint.manifest import DamagedCheckpoint, read_manifest, record_metrics
from megarl.config.show import differences, to_yaml, tree_to_yaml
from megarl.core.errors import MegarlError, UserError
from megarl.core.files import atomic_write, step_name
from megarl.core.records import Event, Notice
from megarl.planning.job import Job, RunState
from megarl.trainer.checkpointing.retention import Retention
from megarl.trainer.checkpointing.saving import CheckpointWriter
from megarl.trainer.checkpointing.writers import export_adapters, export_hf, store_model_files
from megarl.trainer.collectives import first_of, is_rank_zero, run_on_all_ranks, run_on_rank_zero, wait_for_rank_zero
from megarl.trainer.trainer import Trainer


class _Write(NamedTuple):
    """One rank's view of a checkpoint in progress."""

    written: futures.Future[None]
    pruned: futures.Future[None]  # It ends after `written`.

    def needs_attention(self) -> bool:
        """Return whether all is done, or this rank's write has failed, as it does when another rank's hangs."""
        return self.pruned.done() and (is_rank_zero() or self.written.exception() is not None)


class CheckpointManager:
    """Writes a run's checkpoints and Hugging Face exports, and deletes old checkpoints.

    Every rank must call each method. Only rank 0 reads the clock and the folder, so that all ranks decide alike.
    A thread on each rank writes one checkpoint at a time, and rank 0 then announces it and deletes old ones.
    """

    def __init__(
        self,
        job: Job,
        trainer: Trainer,
        activate_trainer: Callable[[], None],
        report: Callable[[Event], None],
        in_background: bool,
    ) -> None:
        """`activate_trainer` is called before each export, to bring offloaded weights back to the device.

        `in_background` says whether training goes on while a checkpoint is written.
        """
        self._activate_trainer, self._in_background = activate_trainer, in_background
        self._job, self._trainer, self._report, self._config = job, trainer, report, job.config.checkpoint
        self._saved_step = job.state.step  # Of the last save that was started.
        self._saved_at, self._published_step = time.monotonic(), job.state.step  # Of the last that was completed.
        self._retention, self._writer = Retention(job.folder, self._config, report), CheckpointWriter(job, trainer)
        self._write: _Write | None = None  # The write whose outcome the ranks have not yet agreed on.

    def prepare_folder(self, total_steps: int) -> None:
        """Set aside whatever the run's folder holds past the resumed step, and record the config and tokenizer."""
        job, step = self._job, self._job.state.step
        is_finished, is_branch = job.resume is not None and step >= total_steps, job.resume and job.resume.is_branch
        if is_finished and is_branch:
            raise UserError(
                f"run.branch_from is at step {step}, where this run ends. Raise run.steps or run.epochs, which count "
                "from the start of the run that it branches from."
            )
        config_yaml = run_on_rank_zero(self._finished_config) if is_finished else to_yaml(job.config)
        if aside := run_on_rank_zero(lambda: job.folder.rewind(None if is_branch else step or None, config_yaml)):
            self._report(Notice(f"what the folder held past step {step} is now in {aside}"))
        if job.resume and not is_branch:  # The launcher has verified this checkpoint.
            run_on_rank_zero(lambda: self._retention.mark_intact(self._checkpoint(step)))
        store_model_files(job)

    def save_if_due(self, state: RunState, total_steps: int) -> None:
        """Start a checkpoint and write a Hugging Face snapshot of the last finished step, each if it is due.

        This also raises if an earlier checkpoint's write has failed since the last call.
        """
        step, every = state.step, self._config.hf_every
        if self._write and first_of(self._write.needs_attention() or None):
            self.finish_write()
        if step and step == self._saved_step:
            run_on_rank_zero(lambda: self._record_late_metrics(step))
        elif wait_for_rank_zero(lambda: self._is_due(step, total_steps)):
            # After the last step there is no training to overlap with, so the copy would only cost memory.
            self._save(state, self._in_background and step < total_steps)
        snapshot = self._job.folder.snapshots / step_name(step)
        if step and every and step % every == 0 and not run_on_rank_zero(snapshot.exists):
            self._export(snapshot)

    def _export(self, path: Path) -> None:
        self._activate_trainer()
        export_hf(self._job, self._trainer.policy.model, path)

    def export_final(self, step: int) -> None:
        """Export the policy to hf/ and any adapters to adapter/, unless an earlier launch has done so at this step."""
        folder, text = self._job.folder, f"{step}\n"

        def is_current() -> bool:
            is_whole = folder.hf.exists() and (folder.adapter.exists() or not self._job.lora)
            return is_whole and folder.hf_step.is_file() and folder.hf_step.read_bytes() == text.encode()

        def record_step() -> None:
            with atomic_write(folder.hf_step) as file:
                file.write(text)

        if step > self._job.state.step or not run_on_rank_zero(is_current):
            run_on_rank_zero(lambda: folder.hf_step.unlink(missing_ok=True))
            if self._job.lora:  # First, since the disk may have no room for the merged model.
                self._activate_trainer()
                export_adapters(self._job, self._trainer.policy.model, folder.adapter)
            self._export(folder.hf)
            run_on_rank_zero(record_step)

    def save_last(self, state: RunState) -> None:
        """Make sure that the last finished step has a complete checkpoint, before an interrupted run ends."""
        try:
            self.finish_write()
        except MegarlError:  # Rank 0 has shown it as a warning, and this save may still succeed.
            self._saved_step = self._published_step
        self._save(state, in_background=False)

    def finish_write(self) -> None:
        """Wait for the checkpoint that is being written, if there is one, and raise on all ranks if it failed."""
        if write := self._write:
            self._write = None
            run_on_all_ranks(write.written.result)  # If one rank's write hangs, those of the others time out.
            wait_for_rank_zero(write.pruned.result)  # This has no timeout, since it may verify an older checkpoint.

    def join_thread(self) -> None:
        """Wait until this rank's write has ended, whatever its outcome. This is not a collective."""
        futures.wait(self._write or ())

    def _save(self, state: RunState, in_background: bool) -> None:
        """Write a checkpoint of the last finished step unless it has one, and delete those that are not kept."""
        if state.step <= self._saved_step:
            return
        self.finish_write()
        path = self._checkpoint(state.step)
        metrics = run_on_rank_zero(lambda: self._job.folder.metrics.line(state.step))
        write = run_on_all_ranks(self._writer.prepare, path, state, metrics, copy=in_background)

        def write_and_announce() -> None:
            try:
                write()
            except Exception as error:
                if in_background and is_rank_zero():  # The loop raises it only at the end of its step.
                    self._report(Notice(f"saving step {state.step} failed: {error}", warning=True))
                raise
            self._saved_at, self._published_step = time.monotonic(), state.step
            if is_rank_zero():
                self._report(Notice(f"saved {path}"))

        def prune() -> None:
            if not written.exception() and is_rank_zero():  # Every rank first waits for its write.
                self._retention.mark_intact(path)
                self._retention.prune()

        self._saved_step, written = state.step, _start_thread(write_and_announce)
        self._write = _Write(written, _start_thread(prune))
        if not in_background:
            self.finish_write()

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
            or (run.save_minutes and not self._write and time.monotonic() - self._saved_at >= 60 * run.save_minutes)
            or (step == total_steps and self._config.final)
            or self._retention.is_best(step, being_written=self._saved_step if self._write else None)
        )


def _start_thread(action: Callable[[], None]) -> futures.Future[None]:
    """Run `action` in a daemon thread. An executor's thread would keep the process alive after Ctrl-C."""
    future = futures.Future[None]()

    def run() -> None:
        try:
            action()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="checkpoint", daemon=True).start()
    return future
