"""Running one rank's trainer through the phases of the training loop."""

from collections import deque
from datetime import timedelta
from typing import TYPE_CHECKING

from megarl.core.system.stop import StopRequest
from megarl.launch.rank import join_ranks
from megarl.planning.job import Job

from . import patches
from .fake_gpu import DEVICE, FakeGpu
from .recorder import PhaseStats, Recorder
from .rows import SyntheticRollouts

if TYPE_CHECKING:
    from megarl.trainer.trainer import Trainer


def rehearse_rank(job: Job, rank: int, microbatches: int | None) -> tuple[list[PhaseStats], int]:
    """Rehearse one rank, and return each phase's statistics and the bytes of host memory that it pins."""
    # These import Megatron, which `patches.import_trainer` must do first.
    from megarl.models.megatron_model import initialize_groups
    from megarl.trainer.stop_poller import StopPoller
    from megarl.trainer.trainer import Trainer

    gpu, synthetic, layout = FakeGpu(), SyntheticRollouts(job, microbatches), job.layout
    recorder = gpu.recorder
    patches.install(gpu, synthetic, rank, layout.ranks)
    join_ranks(True, 0, job.config.cluster.timeout_minutes)
    initialize_groups(layout, timedelta(minutes=job.config.cluster.timeout_minutes))
    with gpu.running():
        with recorder.phase("build"):
            trainer = Trainer(job, DEVICE, StopPoller(StopRequest(), heartbeat=lambda: None))
        for number, (rollout, minibatch_rows) in enumerate(synthetic.rollouts(), 1):
            job.config.train.minibatch_rows = job.config.train.minibatch_rows and minibatch_rows
            job.config.critic.minibatch_rows = None
            with recorder.phase("annotate"):
                annotated = trainer.annotate(rollout, number, 2)
            for minibatch in annotated.minibatches:
                with recorder.phase("update"):
                    trainer.update(annotated, minibatch)
            with recorder.phase("metrics"):
                trainer.metrics(annotated)
            if job.placement.servers and number == 1:
                _rehearse_weight_sync(job, trainer, recorder)
    return recorder.phases, recorder.pinned_bytes


def _rehearse_weight_sync(job: Job, trainer: "Trainer", recorder: Recorder) -> None:
    """Do the trainer's part of a weight sync, without sending anything."""
    from megarl.trainer.gather import gather_adapters
    from megarl.weight_sync.exchange import LeadExchange, SharedExchange

    is_shared = job.placement.is_shared
    exchange = (SharedExchange if is_shared else LeadExchange)(job, trainer.policy.model)
    if is_shared:
        with recorder.phase("offload"):
            trainer.offload_state()
    with recorder.phase("push"):
        if job.served_lora:
            gather_adapters(trainer.policy.model)
        else:
            deque(exchange, maxlen=1)  # As in a transport, each bucket is held while the next is gathered.
        if is_shared:
            trainer.offload_weights()
    if is_shared:
        with recorder.phase("reload"):
            trainer.reload_state()
            trainer.reload_weights()
