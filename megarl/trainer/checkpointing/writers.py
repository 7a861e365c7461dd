"""Writing folders from all ranks at once, so that each appears complete or not at all."""

import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch.distributed as dist

from megarl.checkpoint.adapter_folder import write_adapter_config
from megarl.checkpoint.carried import carried_tensors, store_carried
from megarl.checkpoint.hf_files import Shard, finish_shards, write_shards
from megarl.checkpoint.model_folder import ModelFolder
from megarl.checkpoint.peft_files import write_peft
from megarl.checkpoint.released_form import in_released_form
from megarl.core.errors import MegarlError, RunError
from megarl.core.files import explain_write_error, partial_path, publish, remove_folder
from megarl.models.megatron_model import Model
from megarl.planning.job import Job
from megarl.trainer.collectives import gather_all, is_rank_zero, run_on_all_ranks, run_on_rank_zero, wait_for_rank_zero
from megarl.trainer.gather import gather_adapters, is_stage_lead, stage_tensors


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder for all ranks to write in, and move it to `path` when the block ends.

    Any error removes the folder. A failed write becomes a `RunError` on every rank.
    """
    partial = partial_path(path)

    def finish() -> None:
        remove_folder(path)
        publish(partial, path)

    try:
        run_on_rank_zero(lambda: partial.mkdir(parents=True))
        yield partial
        run_on_rank_zero(finish)
    except MegarlError as error:  # Every rank has this error, and has stopped writing.
        run_on_rank_zero(lambda: shutil.rmtree(partial, ignore_errors=True))
        raise write_failure(path, error) from error
    except BaseException:  # The other ranks may not have this error, so no collective is safe.
        if is_rank_zero():
            shutil.rmtree(partial, ignore_errors=True)
        raise


def write_failure(path: Path, cause: Exception) -> RunError:
    """Return the error for a folder that could not be written."""
    return RunError(f"{explain_write_error(path, cause)} Earlier checkpoints are untouched.")


def store_model_files(job: Job) -> None:
    """Copy the model's config, tokenizer and carried tensors into the run's folder, which then needs no model.path."""
    with atomic_folder(job.folder.model_files) as folder:
        run_on_rank_zero(lambda: job.model.copy_config_and_tokenizer(folder, None))
        wait_for_rank_zero(lambda: store_carried(job.model, folder))


def copy_model_files(job: Job, destination: Path) -> None:
    """Copy what `store_model_files` kept into a checkpoint, from one rank."""
    _stored_model(job).copy_config_and_tokenizer(destination, job.dtype)
    if lora := job.lora:  # The base model has the carried tensors.
        write_adapter_config(destination, lora, job.model.name)
    else:
        store_carried(_stored_model(job), destination)


def export_hf(job: Job, policy: Model, path: Path) -> None:
    """Write the policy as a Hugging Face folder. The first rank of each pipeline stage writes that stage's files."""

    def write(folder: Path) -> list[Shard]:
        tensors = stage_tensors(policy)
        try:
            carried = carried_tensors(_stored_model(job)) if is_rank_zero() else ()
            stored = chain(in_released_form(tensors, policy.architecture), carried)
            return write_shards(folder, stored, dist.get_rank()) if is_stage_lead() else []
        finally:
            deque(tensors, maxlen=0)  # Every rank must finish the gathers, even after a failed write.

    with atomic_folder(path) as folder:
        shards = [shard for written in gather_all(run_on_all_ranks(lambda: write(folder))) for shard in written]
        run_on_rank_zero(lambda: finish_shards(folder, shards))
        run_on_rank_zero(lambda: _stored_model(job).copy_config_and_tokenizer(folder, job.dtype))


def export_adapters(job: Job, policy: Model, path: Path) -> None:
    """Write the policy's adapters as a PEFT folder, with the tokenizer."""
    factors = run_on_all_ranks(gather_adapters, policy)

    def write(folder: Path) -> None:
        assert policy.lora
        write_peft(folder, policy.architecture, policy.lora, job.model.name, factors.__getitem__)
        _stored_model(job).copy_tokenizer(folder)

    with atomic_folder(path) as folder:
        wait_for_rank_zero(lambda: write(folder))


def _stored_model(job: Job) -> ModelFolder:
    return job.model.without_weights(job.folder.model_files)
