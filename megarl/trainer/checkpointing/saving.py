"""Writing a checkpoint from all ranks at once, so that it appears complete or not at all."""

import math
import shutil
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.strategies.global_plan_validation import find_overlapping_chunks

from megarl.checkpoint.manifest import file_checksums, write_manifest
from megarl.checkpoint.megatron_files import chunks_by_weight, stacked_shapes
from megarl.checkpoint.megatron_writer import PendingSlice, WrittenShard, write_index, write_shard
from megarl.checkpoint.model_folder import CRITIC
from megarl.checkpoint.pass_rates import write_pass_rates
from megarl.config.show import public_tree
from megarl.core.errors import RunError
from megarl.core.files import partial_path, publish, remove_folder
from megarl.core.records import Metrics
from megarl.models.lora import saved_table
from megarl.planning.job import Job, RunState
from megarl.trainer.checkpointing.host_copy import HostCopy
from megarl.trainer.checkpointing.local_slices import saved_prefixes, slices_to_save
from megarl.trainer.checkpointing.writers import copy_model_files, write_failure
from megarl.trainer.collectives import is_rank_zero
from megarl.trainer.learner import Learner
from megarl.trainer.trainer import Trainer


@dataclass(frozen=True)
class _RankFiles:
    """What one rank has written."""

    shards: list[WrittenShard]  # One for each learner.
    checksums: dict[str, int]


class CheckpointWriter:
    """Writes the trained models, their optimizers and the run's state. No tensor passes between ranks.

    It has a process group of its own, so a write can run in a thread, whatever the training thread does meanwhile.
    """

    def __init__(self, job: Job, trainer: Trainer) -> None:
        """Every rank must make this at the same point."""
        self._job, self._trainer = job, trainer
        timeout = timedelta(minutes=job.config.cluster.timeout_minutes)
        self._group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))

    def prepare(self, path: Path, state: RunState, metrics: Metrics, copy: bool) -> Callable[[], None]:
        """Return a function that writes the checkpoint. Every rank must call that, and it raises on all or on none.

        With `copy`, it writes from a copy that is made now. Otherwise the trainer must stay as it is until it returns.
        """
        job = self._job
        run = {
            "state": state.to_json(),
            "optimizer_format": "reshardable",
            "layout": asdict(job.layout),
            "dtype": job.dtype,
            "inputs": job.inputs,
            "config": public_tree(job.config),
            "metrics": metrics,
        }
        if job.on_gpu:
            torch.cuda.synchronize()  # Offloading copies to the host without waiting.
        slices = [host.copy_all() if copy else host.stream() for host in self._hosts]
        return partial(self._write, path, run, state, slices)

    @cached_property
    def _hosts(self) -> list[HostCopy]:
        return [HostCopy(list(slices_to_save(learner)), self._trainer.offloaded) for learner in self._trainer.learners]

    def _write(self, path: Path, run: dict[str, Any], state: RunState, slices: list[list[PendingSlice]]) -> None:
        folder = partial_path(path)
        own = _result_or_failure(path, lambda: self._write_own_files(folder, slices))
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.gather_object(own, ranks if is_rank_zero() else None, dst=0, group=self._group)
        outcome: list[RunError | None] = [None]
        if is_rank_zero():
            failure = next((each for each in ranks if isinstance(each, RunError)), None)
            outcome = [failure or _result_or_failure(path, lambda: self._publish(folder, path, run, state, ranks))]
            if outcome[0]:  # Every rank has stopped writing.
                shutil.rmtree(folder, ignore_errors=True)
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        if outcome[0]:
            raise outcome[0]

    def _write_own_files(self, folder: Path, slices: list[list[PendingSlice]]) -> _RankFiles:
        rank, shards, files = dist.get_rank(), [], list[Path]()
        for learner, pending in zip(self._trainer.learners, slices, strict=True):
            destination, model = self._folder_of(learner, folder), learner.model
            shards.append(write_shard(destination, stacked_shapes(model.architecture, model.lora), rank, pending))
            files += destination.glob(f"__{rank}_*.distcp")
        return _RankFiles(shards, file_checksums(folder, files))  # They are still in this machine's page cache.

    def _publish(self, folder: Path, path: Path, run: dict[str, Any], state: RunState, ranks: list[_RankFiles]) -> None:
        for number, learner in enumerate(self._trainer.learners):
            index = write_index(self._folder_of(learner, folder), [rank.shards[number] for rank in ranks])
            _check_complete(learner, index.state_dict_metadata)
        copy_model_files(self._job, folder)
        write_pass_rates(folder, state.tasks)
        write_manifest(folder, run, {name: crc for rank in ranks for name, crc in rank.checksums.items()})
        remove_folder(path)
        publish(folder, path)

    def _folder_of(self, learner: Learner, checkpoint: Path) -> Path:
        return checkpoint if learner is self._trainer.policy else checkpoint / CRITIC


def _result_or_failure[T](path: Path, action: Callable[[], T]) -> T | RunError:
    """Run a part of a write, and return any error instead of raising it, since the other ranks wait for this one."""
    try:
        return action()
    except Exception as error:
        traceback.print_exc()  # To the log.
        return write_failure(path, error)


def _check_complete(learner: Learner, entries: dict[str, Any]) -> None:
    """Raise unless the ranks' slices cover every tensor once. Older checkpoints are deleted on the strength of this."""
    table = saved_table(learner.model.architecture, learner.model.lora)
    for key, weight in {weight.key: weight for weight in table}.items():
        for prefix in [""] if weight.is_frozen else saved_prefixes(learner):
            entry, axes = entries.get(prefix + key), len(weight.stack_index)
            is_filled = entry and sum(math.prod(chunk.sizes) for chunk in entry.chunks) == math.prod(entry.size)
            if not (entry and is_filled) or any(map(find_overlapping_chunks, chunks_by_weight(entry, axes).values())):
                raise RunError(f"the ranks' slices of the {learner.name}'s {prefix}{key} do not cover it exactly once")
