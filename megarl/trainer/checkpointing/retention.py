"""Which checkpoints a run keeps: the newest and the best, of those that are intact. Only rank 0 uses it."""

import contextlib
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

_FileStates = frozenset[tuple[Path, int, int]]


class Retention:
    def __init__(self, folder: RunFolder, config: CheckpointConfig, report: Callable[[Event], None]) -> None:
        self._folder, self._config, self._report = folder, config, report
        self._verdicts: dict[_FileStates, bool] = {}  # A checkpoint is read again only after a file of it changed.
        self._unranked: set[int] = set()

    def trust(self, path: Path) -> None:
        """Count as intact a checkpoint that this run has just written or verified."""
        self._verdicts[_file_states(path)] = True

    def is_best(self, step: int) -> bool:
        """Whether a step that has no checkpoint yet beats all those that have."""
        if not self._config.best_metric:
            return False
        paths, metrics = self._checkpoints(), self._metrics(step)
        return self._best(metrics, lambda other: other == step or self._is_intact(paths[other])) == step

    def prune(self) -> None:
        """Remove all but the newest and the best. One that is found damaged is neither counted nor removed."""
        paths, keep = self._checkpoints(), self._config.keep
        if len(paths) <= keep:
            return
        kept = set(islice((step for step in reversed(paths) if self._is_intact(paths[step])), keep))
        surplus = paths.keys() - kept
        if self._config.best_metric:
            metrics = self._metrics()
            surplus -= {self._best(metrics, lambda step: self._is_intact(paths[step]))}
            # Only the line of a trained step has its time. Without that line, the checkpoint may be the best.
            unranked = {step for step in surplus if "time/step" not in metrics[step]}
            for step in sorted(unranked - self._unranked):
                self._report(Notice(f"keeping {paths[step]}, since its metrics are lost", warning=True))
            self._unranked |= unranked
            surplus -= unranked
        for step in surplus:
            if self._verdicts.get(states := _file_states(paths[step]), True):
                self._verdicts.pop(states, None)
                remove_folder(paths[step])

    def _best(self, metrics: dict[int, Metrics], is_usable: Callable[[int], bool]) -> int | None:
        """The earliest of the best."""
        name, sign = str(self._config.best_metric), -1 if self._config.best_mode == "max" else 1
        ranked = sorted((sign * value, step) for step, line in metrics.items() if (value := line.get(name)) is not None)
        return next((step for _, step in ranked if is_usable(step)), None)

    def _metrics(self, *further_steps: int) -> dict[int, Metrics]:
        """What each checkpoint holds, with its line of metrics.jsonl, which is all that version 1 has."""
        lines = {line["step"]: line for line in self._folder.metrics.read()}
        held = {step: run.get("metrics", {}) for step, (_, run) in self._manifests().items()}
        return {step: held.get(step, {}) | lines.get(step, {}) for step in [*held, *further_steps]}

    def _checkpoints(self) -> dict[int, Path]:
        return {step: path for step, (path, _) in self._manifests().items()}

    def _manifests(self) -> dict[int, tuple[Path, dict[str, Any]]]:
        """Oldest first, without those that lack a file."""
        found = {}
        for step, path in by_step(self._folder.checkpoints).items():
            with contextlib.suppress(UserError):
                found[step] = path, read_manifest(path) or {}
        return found

    def _is_intact(self, path: Path) -> bool:
        if (states := _file_states(path)) not in self._verdicts:
            try:
                verify_contents(path)
                self._verdicts[states] = True
            except DamagedCheckpoint as error:
                self._report(Notice(f"a damaged checkpoint does not count as kept: {error}", warning=True))
                self._verdicts[states] = False
        return self._verdicts[states]


def _file_states(checkpoint: Path) -> _FileStates:
    """Without the manifest, which gains metrics and is checked whenever it is read."""
    paths = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != MANIFEST)
    return frozenset((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
