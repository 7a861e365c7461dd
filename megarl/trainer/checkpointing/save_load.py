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
from megarl.trainer.checkpointing.writers import atomic_folder, copy_model_files
from megarl.trainer.collectives import gather_all, run_on_all_ranks, run_on_rank_zero
from megarl.trainer.learner import Learner
from megarl.trainer.optimizer import Optimizer
from megarl.trainer.trainer import Trainer


def save_checkpoint(job: Job, trainer: Trainer, state: RunState, metrics: Metrics, path: Path) -> None:
    """Write the trained models, their optimizers and the run's state to a new folder. Every rank must call this."""
    optimizer_format = job.config.checkpoint.optimizer_format
    run = {
        "state": state.to_json(),
        "optimizer_format": optimizer_format,
        "layout": asdict(job.layout),
        "dtype": job.dtype,
        "inputs": job.inputs,
        "config": public_tree(job.config),
        "metrics": metrics,
    }
    with atomic_folder(path) as folder:
        for learner in trainer.learners:
            destination = folder if learner is trainer.policy else folder / CRITIC
            run_on_all_ranks(partial(_save_learner, learner, destination, optimizer_format))
        # Each rank reads back the shards that it wrote, which are still in its machine's page cache.
        own_shards = folder.rglob(f"__{torch.distributed.get_rank()}_*.distcp")
        parts = gather_all(run_on_all_ranks(lambda: file_checksums(folder, own_shards)))
        checksums = {name: checksum for part in parts for name, checksum in part.items()}
        copy_model_files(job, folder)
        run_on_rank_zero(lambda: write_manifest(folder, run, checksums))


def load_optimizers(trainer: Trainer, resume: Resume) -> None:
    """Load each optimizer's state from a checkpoint. The weights were loaded from it when the models were built."""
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


def _save_learner(learner: Learner, folder: Path, optimizer_format: str) -> None:
    run_on_all_ranks(lambda: folder.mkdir(exist_ok=True))
    release_free_memory()  # A CPU run's memory peaks while the optimizer state is gathered.
    with learner.optimizer.state_on_device(changes=False):
        weights = _weights(learner)
        optimizer = _optimizer_state(learner.optimizer, weights, optimizer_format, is_loading=False)
        try:
            dist_checkpointing.save({"model": weights, "optimizer": optimizer}, str(folder))
        except OSError:  # Rank 0 writes one file alone, while the others wait for it in a barrier.
            torch.distributed.barrier()
            raise


def _metadata() -> dict[str, Any]:
    return {
        "checkpoint_version": 3.1,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "distrib_optim_fully_reshardable_mem_efficient": True,  # On saving, only one replica gathers.
    }


def _weights(learner: Learner) -> dict[int, dict[str, Any]]:
    """Return each model chunk's sharded state dict.

    The modules' `_extra_state` is left out, since it is empty here and its keys differ between layer specs.
    """
    states = (chunk.sharded_state_dict(metadata=_metadata()) for chunk in learner.model.chunks)
    return {
        number: {name: shard for name, shard in state.items() if "_extra_state" not in name}
        for number, state in enumerate(states)
    }


def _optimizer_state(optimizer: Optimizer, weights: Any, optimizer_format: str, is_loading: bool) -> dict[int, Any]:
    """Return the optimizer's sharded tensors, without the rest of Megatron's state dict.

    The whole dict would tie a checkpoint to its expert layout, restore a stale learning rate, and make the parameters
    of torch's AdamW share one step counter, which silently breaks bias correction.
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
