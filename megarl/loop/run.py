"""Building the training loop's parts on one rank, and running it inside its error handling."""

from collections.abc import Callable

import torch

from megarl.core.records import Event, Notice
from megarl.core.system.stop import StopRequest
from megarl.loop.interruptions import UpdateGuard, checkpoint_on_error, finish_write_on_error
from megarl.loop.lost_servers import RestartingSource, RestartingWeightSync
from megarl.loop.progress import Progress
from megarl.loop.run_log import RunLog
from megarl.loop.training_loop import TrainingLoop
from megarl.planning.job import Job
from megarl.rollout.sources.interface import RolloutSource
from megarl.trainer.checkpointing.background import choose_background
from megarl.trainer.checkpointing.loading import load_optimizers
from megarl.trainer.checkpointing.manager import CheckpointManager
from megarl.trainer.checkpointing.rollback import Rollback
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.stop_poller import StopPoller
from megarl.trainer.trainer import Trainer
from megarl.weight_sync.sync import WeightSync


def run_training(
    job: Job, device: torch.device, source: RolloutSource, stop: StopRequest, report: Callable[[Event], None]
) -> None:
    """Load the models, and train until the run ends. Every rank calls this, once Megatron's groups exist."""
    source_info = run_on_all_ranks(source.open)
    for notice in source_info.notices:
        report(notice)
    progress = Progress(job.state, source_info.steps, report)
    stop_poller = StopPoller(stop, heartbeat=lambda: progress.enter("update"))

    weight_sync = WeightSync(job, source.engines)  # On shared GPUs, this frees the memory that the trainer loads into.
    trainer = Trainer(job, device, stop_poller)
    if job.resume:
        load_optimizers(trainer, job.resume)
    weight_sync.attach(trainer.policy.model, trainer)

    rollback = Rollback(job, trainer)
    if rollback.warning:
        report(Notice(rollback.warning, warning=True))
    in_background = choose_background(job, rollback.makes_copies, report)
    checkpoints = CheckpointManager(job, trainer, weight_sync.activate_trainer, report, in_background)
    checkpoints.prepare_folder(progress.total_steps)  # The folder changes only now that nothing can refuse the run.

    update_guard = UpdateGuard(progress, rollback, stop_poller)
    restarting_sync = RestartingWeightSync(weight_sync, job.config.rollout.max_restarts, stop_poller, report)
    loop = TrainingLoop(
        job=job,
        rollouts=RestartingSource(source, restarting_sync),
        trainer=trainer,
        weight_sync=restarting_sync,
        checkpoints=checkpoints,
        update_guard=update_guard,
        progress=progress,
        log=RunLog(job, progress),
    )
    with finish_write_on_error(checkpoints), checkpoint_on_error(progress, update_guard, checkpoints):
        loop.run()
    adapters = f", and its adapters alone are in {job.folder.adapter}" if job.lora else ""
    report(Notice(f"the trained model is in {job.folder.hf}{adapters}"))
