"""The source that reads saved rollouts: step N trains on file N. It needs neither Ray nor an engine."""

import shutil
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from megarl.config.schema import Config
from megarl.core.errors import UserError, missing_path
from megarl.core.files import by_step, partial_path, publish, step_name, user_path
from megarl.core.records import DataCursor, Rollout
from megarl.models.architecture import Architecture
from megarl.planning.job import Job
from megarl.rollout.group_metadata import GroupMetadata, build_index, describe_group
from megarl.rollout.metrics import Outcome, training_metrics
from megarl.rollout.saved.formats import Address, format_of
from megarl.rollout.saved.records import RowParser, SavedRow
from megarl.rollout.sources.interface import Evaluation, OfflineSource, SourceInfo
from megarl.rollout.sources.ranks import ONE_RANK, Ranks
from megarl.rollout.sources.supervised import HeldOut

_CHECKED_BYTES = 32 * 2**20  # About this much of the first file is checked before the ranks start.


class Replay:
    """Trains on the files in `rollout.replay`, whole and in order, with their stored rewards."""

    engines = None

    def __init__(
        self,
        config: Config,
        model: Architecture,
        cursor: DataCursor,
        ranks: Ranks = ONE_RANK,
        copy_to: Path | None = None,
        held_out: HeldOut | None = None,
    ) -> None:
        """`cursor` is passed on unchanged, since no prompt is drawn. Each file is copied to `copy_to` as it is used."""
        self._config, self._cursor, self._ranks, self._copy_to = config, cursor, ranks, copy_to
        self._files, self._held_out = _replay_files(config), held_out
        reads_routes, needs_reward = bool(config.train.routing_replay), config.algorithm.uses_rewards
        self._parse = RowParser(model, config.reward.correct_at, reads_routes, needs_reward)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        own_rollouts = user_path(config.run.dir).resolve() / "rollouts"
        if _replay_files(config)[1].parent.resolve() == own_rollouts:
            raise UserError("rollout.replay is this run.dir's own rollouts. Replay them into a new run.dir.")

    @classmethod
    def has_routes(cls, config: Config) -> bool:
        """Return whether the first row has routes. If so, every row must."""

        def look(record: dict[str, Any], _place: str) -> Any:
            return record.get("routes") is not None

        first_rows = (islice(format_of(path).scan(path, look, 0, 1), 1) for path in _replay_files(config).values())
        return bool(next((found for _, found in chain.from_iterable(first_rows)), False))

    @classmethod
    def check_rows(cls, config: Config, model: Architecture) -> None:
        shares = max(_size(_replay_files(config)[1]) // _CHECKED_BYTES, 1)
        if shares == 1:
            cls(config, model, DataCursor()).next(1)
        else:  # One process would take minutes for the whole of a large file. The ranks check the rest together.
            cls(config, model, DataCursor(), Ranks(count=shares))._find_rows(_replay_files(config)[1])

    @classmethod
    def for_rank(cls, job: Job, ranks: Ranks) -> Self:
        copy_to = job.folder.rollouts if job.config.run.save_rollouts and ranks.rank == 0 else None
        held_out = HeldOut(job, ranks) if job.config.data.eval else None  # Only `sft` may have any.
        return cls(job.config, job.model.architecture, job.state.cursor, ranks, copy_to, held_out)

    def open(self) -> SourceInfo:
        return SourceInfo(len(self._files), self._held_out.open() if self._held_out else [])

    def evaluate(self, step: int) -> Evaluation:
        if not self._held_out:
            raise UserError("rollout.replay starts no engine, so nothing can be evaluated.")
        return self._held_out.evaluation()

    def next(self, step: int) -> Rollout:
        """Check and index the step's file. Each rank does that for its share, with one group's tokens at a time."""
        path, ranks = self._files[step], self._ranks
        addresses, groups, has_logprobs = self._find_rows(path)
        rows_by_group: dict[int, list[int]] = {}
        for number, group in enumerate(groups):
            rows_by_group.setdefault(group, []).append(number)
        group_rows = list(rows_by_group.values())

        def read(numbers: Iterable[int]) -> list[SavedRow]:
            return list(format_of(path).read(path, self._parse, (addresses[number] for number in numbers)))

        summaries = ranks.concatenate(lambda: [_summarize(read(rows), path) for rows in ranks.share_of(group_rows)])
        index = build_index([metadata for metadata, _ in summaries], group_rows)
        metrics = training_metrics([outcome for _, outcomes in summaries for outcome in outcomes])
        if self._copy_to:
            _copy(path, self._copy_to)
        return Rollout(index, lambda rows: [saved.row for saved in read(rows)], has_logprobs, self._cursor, metrics)

    def _find_rows(self, path: Path) -> tuple[list[Address], list[int], bool]:
        """Return each row's address and group, in training order, and whether all have the sampler's log-probs."""

        def scan() -> list[tuple[Address, int, bool]]:
            rows = format_of(path).scan(path, self._parse, self._ranks.rank, self._ranks.count)
            return [(address, saved.group, saved.row.logprobs is not None) for address, saved in rows]

        found = sorted(self._ranks.concatenate(scan))
        has_logprobs = all(has for *_, has in found)
        if not has_logprobs:
            self._refuse_if_logprobs_are_needed(path)
        return [address for address, *_ in found], [group for _, group, _ in found], has_logprobs

    def _refuse_if_logprobs_are_needed(self, path: Path) -> None:
        if self._config.algorithm.old_logprobs == "sampler":
            raise UserError(f"{path} has rows without `logprobs`. Set algorithm.old_logprobs=trainer.")
        if self._config.correction != "none":
            raise UserError(f"{path} has rows without `logprobs`. Set algorithm.correction=none.")


SOURCE: type[OfflineSource] = Replay


def _copy(path: Path, folder: Path) -> None:
    """Copy a saved rollout, which is a file or a folder, so that it appears whole or not at all."""
    folder.mkdir(exist_ok=True)
    partial = partial_path(folder / path.name)
    if path.is_file():
        shutil.copyfile(path, partial)
    else:
        partial.mkdir()  # Not `copytree`, which would keep a read-only original's permissions.
        for part in path.glob("*.parquet"):
            shutil.copyfile(part, partial / part.name)
    publish(partial, folder / path.name)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.glob("*")))


def _replay_files(config: Config) -> dict[int, Path]:
    """Return the file of each of the run's steps. `rollout.replay` is a folder of them, or the run that saved them."""
    folder = user_path(config.rollout.replay)
    if not folder.exists():
        raise missing_path("rollout.replay", folder)
    files = _files_in(folder) or _files_in(folder / "rollouts")
    steps = config.run.steps or max(files, default=1)
    for step in range(1, steps + 1):
        if step not in files:
            hint = f" Restore it, or set run.steps={step - 1}." if step > 1 else ""
            raise UserError(f"rollout.replay: {folder} has no {step_name(step)}.jsonl or .parquet.{hint}")
    return {step: files[step] for step in range(1, steps + 1)}


def _files_in(folder: Path) -> dict[int, Path]:
    text, parquet = by_step(folder, ".jsonl"), by_step(folder, ".parquet")
    if both := sorted(text.keys() & parquet.keys()):
        raise UserError(f"rollout.replay: {folder} has {text[both[0]].name} and {parquet[both[0]].name}. Remove one.")
    return text | parquet


def _summarize(group: list[SavedRow], path: Path) -> tuple[GroupMetadata, list[Outcome]]:
    """Return a group's metadata, and the outcome of each of its episodes."""
    episodes = _rows_by_episode(group, path)
    outcomes = []
    for numbers in episodes:
        first = group[numbers[0]]
        outcomes.append(Outcome.of(first.score, [group[n].row for n in numbers], kind=first.kind, answer=first.answer))
    episode_of = {number: episode for episode, numbers in enumerate(episodes) for number in numbers}
    rewards = [saved.score.reward or 0.0 for saved in group]
    rows, extras = [saved.row for saved in group], [saved.score.extras for saved in group]
    return describe_group(rows, [episode_of[n] for n in range(len(group))], rewards, group[0].source, extras), outcomes


def _rows_by_episode(group: list[SavedRow], path: Path) -> list[list[int]]:
    """Return the row numbers of each episode in a group. A row that names no episode is one by itself."""
    episodes: dict[object, list[int]] = {}
    for number, saved in enumerate(group):
        rows = episodes.setdefault(object() if saved.episode is None else saved.episode, [])
        rows.append(number)
        if saved.score.reward != group[rows[0]].score.reward:
            raise UserError(f"{path}: the rows of episode {saved.episode} in group {saved.group} differ in reward.")
    return list(episodes.values())
