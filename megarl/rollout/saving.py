"""Saving a step's rollout. Each worker writes the groups that it played, and the coordinator joins those parts.

For parquet, that is one rename. For JSONL, it copies all their bytes into one file.
"""

import asyncio
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from megarl.core.files import partial_path
from megarl.core.records import Group
from megarl.rollout.saved.formats import format_of
from megarl.rollout.saved.records import group_records
from megarl.rollout.summaries import GroupSummary

if TYPE_CHECKING:
    from megarl.rollout.worker import WorkerHandle


@dataclass(frozen=True)
class GroupToSave:
    """A group, with its place in the step."""

    stored: "ray.ObjectRef[Group]"
    number: int
    first_episode: int
    first_row: int


async def save_rollout(
    path: Path, trained: Sequence[GroupSummary], weight_version: int, workers: Sequence["WorkerHandle"]
) -> None:
    """Save the trained groups at `path`, whole or not at all. `weight_version` is that of the weights they train."""
    by_worker: dict[int, list[GroupToSave]] = {}
    episodes = rows = 0
    for number, summary in enumerate(trained):
        by_worker.setdefault(summary.worker, []).append(GroupToSave(summary.stored, number, episodes, rows))
        episodes += sum(outcome.score.reward is not None for outcome in summary.outcomes)
        rows += len(summary.metadata or ())
    folder, count = partial_path(path), len(by_worker)
    parts = {worker: folder / f"part-{n:05d}-of-{count:05d}{path.suffix}" for n, worker in enumerate(by_worker)}
    folder.mkdir(parents=True)
    try:
        calls = (workers[n].save_part.remote(parts[n], groups, weight_version) for n, groups in by_worker.items())
        sizes = dict(zip(by_worker, map(iter, await asyncio.gather(*calls)), strict=True))
        in_order = [(parts[summary.worker], next(sizes[summary.worker])) for summary in trained]
        await asyncio.to_thread(format_of(path).join_parts, folder, in_order, path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


async def save_part(path: Path, groups: Sequence[GroupToSave], weight_version: int) -> list[int]:
    """Write one worker's groups, and return the size of each. The worker's other episodes go on meanwhile."""
    fetched = await asyncio.gather(*(group.stored for group in groups))
    records = (
        (place.first_row, list(group_records(group, place.number, place.first_episode, weight_version)))
        for place, group in zip(groups, fetched, strict=True)
    )
    return await asyncio.to_thread(format_of(path).write_part, path, records)
