"""Loading the optimizers' state from a checkpoint. The weights were loaded from it when the models were built."""

from pathlib import Path

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding

from megarl.checkpoint.megatron_files import MegatronReader
from megarl.checkpoint.slices import state_prefix
from megarl.models.lora import saved_table
from megarl.planning.job import Resume
from megarl.trainer.checkpointing.local_slices import slices_to_load
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.learner import Learner
from megarl.trainer.optimizer import MASTER, MOMENTS, Optimizer
from megarl.trainer.trainer import Trainer


def load_optimizers(trainer: Trainer, resume: Resume) -> None:
    """Load each optimizer's state and step count. Every rank calls this, and reads only its own shard."""
    for learner in trainer.learners:
        folder, optimizer = resume.folder if learner is trainer.policy else resume.folder.critic(), learner.optimizer
        reader = MegatronReader(folder.path, folder.architecture, learner.model.lora)
        reader.check_runs_no_code()
        with optimizer.state_on_device(changes=True):
            if resume.optimizer_format == "fixed_layout":
                _load_buckets(optimizer, folder.path)
            else:
                _load_slices(learner, reader)
        learner.progress = resume.state.progress[learner.name]
        optimizer.set_updates(learner.progress.updates)


def _load_slices(learner: Learner, reader: MegatronReader) -> None:
    """Load state that is stored in the weights' shapes, whatever layout and dtype it was saved with."""
    optimizer, prefixes = learner.optimizer, {name: state_prefix(name) for name in MOMENTS}
    was_rounded = reader.dtype(saved_table(learner.model.architecture, learner.model.lora)[0]) != torch.float32
    if was_rounded or optimizer.has_master_copy:
        prefixes[MASTER] = state_prefix(MASTER) if was_rounded else ""  # Float32 weights are their own masters.

    def read() -> None:
        for local in slices_to_load(learner, prefixes):
            local.view().copy_(reader.read_slice(local.slice).view(-1))

    run_on_all_ranks(read)
    if was_rounded and not optimizer.has_master_copy:  # Each replica has read its masters into the model itself.
        for module in optimizer.modules:
            module.start_param_sync(force_sync=True)


def _load_buckets(optimizer: Optimizer, folder: Path) -> None:
    """Load a `fixed_layout` state of format version 1 or 2, which is stored as Megatron's flat buckets.

    The rest of Megatron's state dict is left out. It would restore a stale learning rate, and make the parameters of
    torch's AdamW share one step counter, which silently breaks bias correction.
    """
    wanted = {}
    for number, part in enumerate(optimizer.parts):
        wanted[number] = part.sharded_param_state_dp_reshardable({}, True, {"checkpoint_version": 3.1})
        add_prefix_for_sharding(wanted[number], f"optimizer.part_{number}.")
    loaded = dist_checkpointing.load({"optimizer": wanted}, str(folder))["optimizer"]
    for number, part in enumerate(optimizer.parts):
        part.load_parameter_state_from_dp_reshardable(loaded[number])
