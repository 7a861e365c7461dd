"""Choosing which checkpoints a run keeps."""

import contextlib
import threading
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from megarl.checkpoint.manifest import MANIFEST, DamagedCheckpoint, read_manifest, verify_contents
from megarl.config.schema import CheckpointConfig
from megarl.core.errors import UserError
from megarl.core.files import by_step, remove_folder
from megarl.core.records import Event, Metrics, Notice
from megarl.tracking.run_folder import RunFolder

_FileStats = frozenset[tuple[Path, int, int]]  # Each file's path, size and modification time.


class Retention:
    """Keeps the newest intact checkpoints and the best one, and deletes the rest.

    Only rank 0 uses it: `is_best` from the training thread, and `prune` from the thread that writes checkpoints.
    """

    def __init__(self, folder: RunFolder, config: CheckpointConfig, report: Callable[[Event], None]) -> None:
        self._folder, self._config, self._report = folder, config, report
        self._verified: dict[_FileStats, bool] = {}  # A checkpoint is verified again only after its files change.
        self._unranked: set[int] = set()  # Steps whose lost metrics have been warned of.
        self._lock = threading.Lock()  # No checkpoint is deleted while `is_best` looks at it.

    def mark_intact(self, path: Path) -> None:
        """Skip the verification of a checkpoint that this run has just written or verified."""
        self._verified[_file_stats(path)] = True

    def is_best(self, step: int, being_written: int | None = None) -> bool:
        """Return whether a step that has no checkpoint yet has a better metric than every intact checkpoint.

        The step `being_written` counts as one of those, so that the answer does not depend on the disk's speed.
        """
        if not self._config.best_metric:
            return False
        new = [step] if being_written is None else [step, being_written]
        with self._lock:
            paths, metrics = self._checkpoints(), self._metrics(*new)
            return self._best(metrics, lambda other: other in new or self._is_intact(paths[other])) == step

    def prune(self) -> None:
        """Delete all but the newest checkpoints and the best. A damaged one is neither counted nor deleted."""
        with self._lock:
            self._prune()

    def _prune(self) -> None:
        paths, keep = self._checkpoints(), self._config.keep
        if len(paths) <= keep:
            return
        kept = set(islice((step for step in reversed(paths) if self._is_intact(paths[step])), keep))
        surplus = paths.keys() - kept
        if self._config.best_metric:
            metrics = self._metrics()
            surplus -= {self._best(metrics, lambda step: self._is_intact(paths[step]))}
            # Every trained step logs time/step. A checkpoint without it has lost its metrics, and may be the best.
            unranked = {step for step in surplus if "time/step" not in metrics[step]}
            for step in sorted(unranked - self._unranked):
                self._report(Notice(f"keeping {paths[step]}, since its metrics are lost", warning=True))
            self._unranked |= unranked
            surplus -= unranked
        for step in surplus:
            if self._verified.get(stats := _file_stats(paths[step]), True):
                self._verified.pop(stats, None)
                remove_folder(paths[step])

    def _best(self, metrics: dict[int, Metrics], is_usable: Callable[[int], bool]) -> int | None:
        """Return the usable step with the best metric, and the earliest of those that tie."""
        name, sign = str(self._config.best_metric), -1 if self._config.best_mode == "max" else 1
        ranked = sorted((sign * value, step) for step, line in metrics.items() if (value := line.get(name)) is not None)
        return next((step for _, step in ranked if is_usable(step)), None)

    def _metrics(self, *further_steps: int) -> dict[int, Metrics]:
        """Return the metrics of each checkpoint's step and of `further_steps`.

        They come from the manifests and from metrics.jsonl. A manifest of format version 1 has none.
        """
        lines = {line["step"]: line for line in self._folder.metrics.read()}
        stored = {step: run.get("metrics", {}) for step, (_, run) in self._manifests().items()}
        return {step: stored.get(step, {}) | lines.get(step, {}) for step in [*stored, *further_steps]}

    def _checkpoints(self) -> dict[int, Path]:
        return {step: path for step, (path, _) in self._manifests().items()}

    def _manifests(self) -> dict[int, tuple[Path, dict[str, Any]]]:
        """Return each checkpoint's path and manifest by step, oldest first. One that lacks a file is left out."""
        found = {}
        for step, path in by_step(self._folder.checkpoints).items():
            with contextlib.suppress(UserError):
                found[step] = path, read_manifest(path) or {}
        return found

    def _is_intact(self, path: Path) -> bool:
        if (stats := _file_stats(path)) not in self._verified:
            try:
                verify_contents(path)
                self._verified[stats] = True
            except DamagedCheckpoint as error:
                self._report(Notice(f"a damaged checkpoint does not count as kept: {error}", warning=True))
                self._verified[stats] = False
        return self._verified[stats]


def _file_stats(checkpoint: Path) -> _FileStats:
    """Describe a checkpoint's files, except the manifest, which gains metrics and is checked whenever it is read."""
    paths = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != MANIFEST)
    return frozenset((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
