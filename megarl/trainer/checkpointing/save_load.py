"""Saving and loading Megatron distributed checkpoints."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding

from megarl.checkpoint.manifest import file_checksums, write_manifest
from megarl.checkpoint.megatron_files import MegatronReader
from megarl.checkpoint.model_folder import CRITIC
from megarl.config.show import public_tree
from megarl.core.records import Metrics
from megarl.planning.job import Job, Resume, RunState
from megarl.platform.device import release_free_memory
from megarl.trainer.checkpointing.writers import copy_companions, shared_folder
from megarl.trainer.collectives import gather_all, run_on_all_ranks, run_on_rank_zero
from megarl.trainer.learner import Learner
from megarl.trainer.optimizer import Optimizer
from megarl.trainer.trainer import Trainer


def save_checkpoint(job: Job, trainer: Trainer, state: RunState, metrics: Metrics, path: Path) -> None:
    optimizer_format = job.config.checkpoint.optimizer_format
    run = {
        "state": asdict(state),
        "optimizer_format": optimizer_format,
        "layout": asdict(job.layout),
        "dtype": job.dtype,
        "inputs": job.inputs,
        "config": public_tree(job.config),
        "metrics": metrics,
    }
    with shared_folder(path) as folder:
        for learner in trainer.learners:
            run_on_all_ranks(
                partial(_save, learner, folder if learner is trainer.policy else folder / CRITIC, optimizer_format)
            )
        # Each rank reads back the shards that it wrote, which are still in its machine's page cache.
        own_shards = folder.rglob(f"__{torch.distributed.get_rank()}_*.distcp")
        parts = gather_all(run_on_all_ranks(lambda: file_checksums(folder, own_shards)))
        copy_companions(job, folder)
        run_on_rank_zero(
            lambda: write_manifest(folder, run, {name: crc for part in parts for name, crc in part.items()})
        )


def load_optimizers(trainer: Trainer, resume: Resume) -> None:
    """The weights are not loaded here: the models were built from the checkpoint's folder."""
    for learner in trainer.learners:
        folder, optimizer = resume.folder if learner is trainer.policy else resume.folder.critic(), learner.optimizer
        MegatronReader(folder.path, folder.architecture).check_runs_no_code()
        with optimizer.state_on_device(changes=True):
            wanted = _optimizer_state(optimizer, _weights(learner), resume.optimizer_format, is_loading=True)
            loaded = dist_checkpointing.load({"optimizer": wanted}, str(folder.path))["optimizer"]
            for number, part in enumerate(optimizer.parts):
                if resume.optimizer_format == "reshardable":
                    part.load_parameter_state_from_fully_reshardable(loaded[number])
                else:
                    part.load_parameter_state_from_dp_reshardable(loaded[number])
        learner.progress = resume.state.progress[learner.name]
        optimizer.set_updates(learner.progress.updates)


def _save(learner: Learner, folder: Path, optimizer_format: str) -> None:
    run_on_all_ranks(lambda: folder.mkdir(exist_ok=True))
    release_free_memory()  # Gathering the optimizer is the peak of a CPU run.
    with learner.optimizer.state_on_device(changes=False):
        weights = _weights(learner)
        optimizer = _optimizer_state(learner.optimizer, weights, optimizer_format, is_loading=False)
        try:
            dist_checkpointing.save({"model": weights, "optimizer": optimizer}, str(folder))
        except OSError:  # From the one file that rank 0 writes itself, while the others wait in a barrier.
            torch.distributed.barrier()
            raise


def _metadata() -> dict[str, Any]:
    return {
        "checkpoint_version": 3.1,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "distrib_optim_fully_reshardable_mem_efficient": True,  # On saving, only one replica gathers.
    }


def _weights(learner: Learner) -> dict[int, dict[str, Any]]:
    """Without the modules' `_extra_state`, which is empty here and differs between layer specs."""
    states = (chunk.sharded_state_dict(metadata=_metadata()) for chunk in learner.model.chunks)
    return {
        number: {name: shard for name, shard in state.items() if "_extra_state" not in name}
        for number, state in enumerate(states)
    }


def _optimizer_state(optimizer: Optimizer, weights: Any, optimizer_format: str, is_loading: bool) -> dict[int, Any]:
    """Only the tensors. Megatron's whole state dict ties a checkpoint to its expert layout, restores a stale
    learning rate, and makes torch's AdamW share one step counter, which silently breaks bias correction.
    """
    states = {}
    for number, part in enumerate(optimizer.parts):
        if optimizer_format == "reshardable":
            state = part.sharded_param_state_fully_reshardable(weights, is_loading, _metadata())
        else:
            state = part.sharded_param_state_dp_reshardable(weights, is_loading, _metadata())
            # The dense and the expert optimizer would otherwise use the same keys.
            add_prefix_for_sharding(state, f"optimizer.part_{number}.")
        if state is not None:
            states[number] = state
    return states
