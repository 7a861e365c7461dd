"""When checkpoints and snapshots are written, and which are kept."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from megarl.errors import MegarlError, UserError
from megarl.files import by_step, remove_folder, step_name
from megarl.job import Job, RunState
from megarl.models.manifest import read_manifest
from megarl.records import Event, Metrics, Notice
from megarl.trainer.checkpoint import save_checkpoint
from megarl.trainer.collectives import on_lead, together
from megarl.trainer.saving import export_hf
from megarl.trainer.trainer import Trainer


class Keeper:
    """Every rank calls each method. Rank 0 alone reads the clock and the folder, so that all agree."""

    def __init__(self, job: Job, trainer: Trainer, report: Callable[[Event], None]) -> None:
        self._report = report
        self._job, self._trainer, self._config = job, trainer, job.config.checkpoint
        self._saved_at, self._saved_step = time.monotonic(), job.state.step
        self._best = on_lead(lambda: max(self._merits().values(), default=-math.inf))

    def is_due(self, step: int, steps: int, metrics: Metrics) -> bool:
        run = self._job.config.run
        minutes = on_lead(lambda: (time.monotonic() - self._saved_at) / 60)
        return bool(
            (run.save_every and step % run.save_every == 0)
            or (run.save_minutes and minutes >= run.save_minutes)
            or (step == steps and self._config.final)
            or self._merit(metrics) > self._best
        )

    def save(self, state: RunState, metrics: Metrics) -> None:
        if state.step > self._saved_step:
            save_checkpoint(self._job, self._trainer, state, metrics)
            self._saved_at, self._saved_step = time.monotonic(), state.step
            self._best = max(self._best, self._merit(metrics))
            on_lead(self._prune)
            self._report(Notice(f"saved {self._job.folder.checkpoints / step_name(state.step)}"))

    def saving_if_it_fails[T](self, action: Callable[[], T], state: RunState, metrics: Metrics) -> T:
        """For waits during which the weights are those of a finished step, so that a stop loses nothing."""
        try:
            return together(action)
        except MegarlError:
            self.save(state, metrics)
            raise

    def snapshot_if_due(self, step: int) -> None:
        path = self._job.folder.snapshots / step_name(step)
        if step and self._config.hf_every and step % self._config.hf_every == 0 and not on_lead(path.exists):
            export_hf(self._job, self._trainer.policy, path)

    def _merit(self, metrics: Metrics) -> float:
        value = metrics.get(self._config.best_metric or "")
        if value is None or math.isnan(value):
            return -math.inf
        return value if self._config.best_mode == "max" else -value

    def _merits(self) -> dict[Path, float]:
        """Of the whole checkpoints, oldest first. Others are neither counted nor removed."""
        merits = {}
        for path in by_step(self._job.folder.checkpoints).values():
            try:
                merits[path] = self._merit((read_manifest(path).run or {}).get("metrics", {}))
            except UserError:
                continue
        return merits

    def _prune(self) -> None:
        merits = self._merits()
        best = max(merits, key=merits.__getitem__)
        for path in list(merits)[: -self._config.keep]:
            if path != best or merits[best] == -math.inf:
                remove_folder(path)
