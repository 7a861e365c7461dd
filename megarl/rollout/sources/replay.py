"""The source that reads saved rollouts: step N trains on file N. It needs neither Ray nor an engine."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from megarl.config.schema import Config
from megarl.core.errors import UserError, missing_path
from megarl.core.files import atomic_write, by_step, step_name, user_path
from megarl.core.records import DataCursor, Rollout, Row
from megarl.models.architecture import Architecture
from megarl.planning.job import Job
from megarl.rollout.group_metadata import GroupMetadata, build_index, describe_group
from megarl.rollout.metrics import Outcome, training_metrics
from megarl.rollout.saved import SavedRow, parse_line
from megarl.rollout.sources.interface import Evaluation, OfflineSource, SourceInfo


class Replay:
    """Trains on the files in `rollout.replay`, whole and in order, with their stored rewards."""

    engines = None

    def __init__(self, config: Config, model: Architecture, cursor: DataCursor, copy_to: Path | None = None) -> None:
        """`cursor` is passed on unchanged, since no prompt is drawn. Each file is copied to `copy_to` as it is used."""
        self._config, self._model, self._cursor, self._copy_to = config, model, cursor, copy_to
        self._files = _replay_files(config)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        own_rollouts = user_path(config.run.dir).resolve() / "rollouts"
        if _replay_files(config)[1].parent.resolve() == own_rollouts:
            raise UserError("rollout.replay is this run.dir's own rollouts. Replay them into a new run.dir.")

    @classmethod
    def check_rows(cls, config: Config, model: Architecture) -> None:
        cls(config, model, DataCursor()).next(1)

    @classmethod
    def for_rank(cls, job: Job, rank: int) -> Self:
        copy_to = job.folder.rollouts if job.config.run.save_rollouts and rank == 0 else None
        return cls(job.config, job.model.architecture, job.state.cursor, copy_to)

    def open(self) -> SourceInfo:
        return SourceInfo(len(self._files), [])

    def evaluate(self, step: int) -> Evaluation:
        raise UserError("rollout.replay starts no engine, so nothing can be evaluated.")

    def next(self, step: int) -> Rollout:
        """Check and index the step's file. Only one group's tokens are in memory at a time."""
        file = _RolloutFile(self._files[step], self._model, self._config.reward.correct_at)
        rows_by_group: dict[int, list[int]] = {}
        has_logprobs = True
        for number, saved in enumerate(file.read(range(len(file)))):
            rows_by_group.setdefault(saved.group, []).append(number)
            has_logprobs &= saved.row.logprobs is not None
        if not has_logprobs:
            self._refuse_if_logprobs_are_needed(file.path)

        groups = [_summarize(list(file.read(numbers)), file.path) for numbers in rows_by_group.values()]
        index = build_index([metadata for metadata, _ in groups], list(rows_by_group.values()))
        metrics = training_metrics([outcome for _, outcomes in groups for outcome in outcomes])
        if self._copy_to:
            file.copy_to(self._copy_to)
        return Rollout(index, file.fetch, has_logprobs, self._cursor, metrics)

    def _refuse_if_logprobs_are_needed(self, path: Path) -> None:
        if self._config.algorithm.old_logprobs == "sampler":
            raise UserError(f"{path} has rows without `logprobs`. Set algorithm.old_logprobs=trainer.")
        if self._config.correction != "none":
            raise UserError(f"{path} has rows without `logprobs`. Set algorithm.correction=none.")


SOURCE: type[OfflineSource] = Replay


class _RolloutFile:
    """Reads the rows of a saved rollout by number. It keeps only each row's line number and byte offset."""

    def __init__(self, path: Path, model: Architecture, correct_at: float) -> None:
        self.path, self._model, self._correct_at = path, model, correct_at
        self._lines: list[tuple[int, int]] = []
        offset = 0
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if line.strip():
                    self._lines.append((line_number, offset))
                offset += len(line)

    def __len__(self) -> int:
        return len(self._lines)

    def read(self, numbers: Iterable[int]) -> Iterator[SavedRow]:
        with self.path.open("rb") as file:
            for number in numbers:
                line_number, offset = self._lines[number]
                file.seek(offset)
                yield parse_line(file.readline(), f"{self.path}, line {line_number}", self._model, self._correct_at)

    def fetch(self, numbers: Iterable[int]) -> list[Row]:
        return [saved.row for saved in self.read(numbers)]

    def copy_to(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        with self.path.open(encoding="utf-8") as original, atomic_write(folder / self.path.name) as copy:
            shutil.copyfileobj(original, copy)


def _replay_files(config: Config) -> dict[int, Path]:
    """Return the file of each of the run's steps. `rollout.replay` is a folder of them, or the run that saved them."""
    folder = user_path(config.rollout.replay)
    if not folder.exists():
        raise missing_path("rollout.replay", folder)
    files = by_step(folder, ".jsonl") or by_step(folder / "rollouts", ".jsonl")
    steps = config.run.steps or max(files, default=1)
    for step in range(1, steps + 1):
        if step not in files:
            hint = f" Restore it, or set run.steps={step - 1}." if step > 1 else ""
            raise UserError(f"rollout.replay: {folder} has no {step_name(step)}.jsonl.{hint}")
    return {step: files[step] for step in range(1, steps + 1)}


def _summarize(group: list[SavedRow], path: Path) -> tuple[GroupMetadata, list[Outcome]]:
    """Return a group's metadata, and the outcome of each of its episodes."""
    episodes = _rows_by_episode(group, path)
    outcomes = []
    for numbers in episodes:
        first = group[numbers[0]]
        outcomes.append(Outcome.of(first.score, [group[n].row for n in numbers], kind=first.kind, answer=first.answer))
    episode_of = {number: episode for episode, numbers in enumerate(episodes) for number in numbers}
    rewards = [saved.score.reward or 0.0 for saved in group]
    return describe_group([saved.row for saved in group], [episode_of[n] for n in range(len(group))], rewards), outcomes


def _rows_by_episode(group: list[SavedRow], path: Path) -> list[list[int]]:
    """Return the row numbers of each episode in a group. A row that names no episode is one by itself."""
    episodes: dict[object, list[int]] = {}
    for number, saved in enumerate(group):
        rows = episodes.setdefault(object() if saved.episode is None else saved.episode, [])
        rows.append(number)
        if saved.score.reward != group[rows[0]].score.reward:
            raise UserError(f"{path}: the rows of episode {saved.episode} in group {saved.group} differ in reward.")
    return list(episodes.values())
