"""Training on saved rollouts. Needs neither Ray nor an engine."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from megarl.config.schema import Config
from megarl.core.errors import UserError, missing_path
from megarl.core.files import atomic_write, by_step, step_name, user_path
from megarl.core.records import DataCursor, Rollout, Row
from megarl.models.architecture import Architecture
from megarl.rollout.group_metadata import build_index, outline_group
from megarl.rollout.metrics import Outcome, training_metrics
from megarl.rollout.saved import SavedRow, parse_line
from megarl.rollout.sources.interface import Evaluation, SourceInfo


def replay_files(config: Config) -> dict[int, Path]:
    """The file of each step of the run."""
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


class Replay:
    def __init__(self, config: Config, model: Architecture, ledger: DataCursor, copy_to: Path | None = None) -> None:
        self._copy_to = copy_to
        self._config, self._model, self._ledger = config, model, ledger
        self._files = replay_files(config)

    def open(self) -> SourceInfo:
        return SourceInfo(len(self._files), [])

    def evaluate(self, step: int) -> Evaluation:
        raise UserError("rollout.replay starts no engine, so nothing can be evaluated.")

    def next(self, step: int) -> Rollout:
        """Holds one group's tokens at a time, and remembers where each row is in the file."""
        path = self._files[step]
        lines, members = list(_line_starts(path)), dict[int, list[int]]()

        def read(numbers: Iterable[int]) -> Iterator[SavedRow]:
            with path.open("rb") as file:
                for line, offset in (lines[number] for number in numbers):
                    file.seek(offset)
                    yield parse_line(
                        file.readline(), f"{path}, line {line}", self._model, self._config.reward.correct_at
                    )

        has_logprobs = True
        for number, saved in enumerate(read(range(len(lines)))):
            members.setdefault(saved.group, []).append(number)
            has_logprobs &= saved.row.logprobs is not None
        if not has_logprobs and self._config.algorithm.old_logprobs == "sampler":
            raise UserError(f"{path} has rows without `logprobs`. Set algorithm.old_logprobs=trainer.")
        if not has_logprobs and self._config.correction != "none":
            raise UserError(f"{path} has rows without `logprobs`. Set algorithm.correction=none.")

        outlines, outcomes = [], []
        for numbers in members.values():
            group = list(read(numbers))
            episodes = _episodes(group, path)
            for rows in episodes:
                first = group[rows[0]]
                outcomes.append(
                    Outcome.of(first.score, [group[n].row for n in rows], kind=first.kind, answer=first.answer)
                )
            episode_of = {n: episode for episode, rows in enumerate(episodes) for n in rows}
            rewards = [saved.score.reward or 0.0 for saved in group]
            outlines.append(outline_group([s.row for s in group], [episode_of[n] for n in range(len(group))], rewards))

        def fetch(numbers: Iterable[int]) -> list[Row]:
            return [saved.row for saved in read(numbers)]

        if self._copy_to:
            self._copy_to.mkdir(exist_ok=True)
            with path.open(encoding="utf-8") as saved_file, atomic_write(self._copy_to / path.name) as copy:
                shutil.copyfileobj(saved_file, copy)
        index = build_index(outlines, list(members.values()))
        return Rollout(index, fetch, has_logprobs, self._ledger, training_metrics(outcomes))


def _line_starts(path: Path) -> Iterator[tuple[int, int]]:
    offset = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield number, offset
            offset += len(line)


def _episodes(group: list[SavedRow], path: Path) -> list[list[int]]:
    episodes: dict[object, list[int]] = {}
    for number, saved in enumerate(group):
        rows = episodes.setdefault(object() if saved.episode is None else saved.episode, [])
        rows.append(number)
        if saved.score.reward != group[rows[0]].score.reward:
            raise UserError(f"{path}: the rows of episode {saved.episode} in group {saved.group} differ in reward.")
    return list(episodes.values())
