"""Makes a run save checkpoints of format version 2, whose tensors Megatron's own gather and writer produced."""

from megarl.checkpoint import manifest
from megarl.checkpoint.model_folder import CRITIC


def save_as_version_2(stop):
    """Pass this to `replay` as `inject`. Only a run's last checkpoint can be written in this way."""
    from megarl.trainer.checkpointing.saving import CheckpointWriter

    manifest._oldest_version_for, CheckpointWriter._write = lambda *_: 2, _write


def _write(writer, path, run, *_):
    from megarl.trainer.checkpointing.writers import atomic_folder, copy_model_files
    from megarl.trainer.collectives import run_on_rank_zero

    optimizer_format = writer._job.config.checkpoint.optimizer_format
    with atomic_folder(path) as folder:
        for learner in writer._trainer.learners:
            _save_learner(learner, folder / CRITIC if learner.name == "critic" else folder, optimizer_format)
        run_on_rank_zero(lambda: copy_model_files(writer._job, folder))
        run_on_rank_zero(lambda: manifest.write_manifest(folder, run | {"optimizer_format": optimizer_format}))


def _save_learner(learner, folder, optimizer_format):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing.utils import add_prefix_for_sharding

    metadata = {
        "checkpoint_version": 3.1,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        "distrib_optim_fully_reshardable_mem_efficient": True,
    }
    weights, optimizer = {}, {}
    for number, chunk in enumerate(learner.model.chunks):
        state = chunk.sharded_state_dict(metadata=metadata)
        weights[number] = {name: shard for name, shard in state.items() if "_extra_state" not in name}
    for number, part in enumerate(learner.optimizer.parts):
        if optimizer_format == "reshardable":
            state = part.sharded_param_state_fully_reshardable(weights, False, metadata)
        else:
            state = part.sharded_param_state_dp_reshardable(weights, False, metadata)
            add_prefix_for_sharding(state, f"optimizer.part_{number}.")
        if state is not None:
            optimizer[number] = state
    folder.mkdir(exist_ok=True)
    dist_checkpointing.save({"model": weights, "optimizer": optimizer}, str(folder))
