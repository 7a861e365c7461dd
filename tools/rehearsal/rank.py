"""One rank's steps, in the order of the training loop."""

from datetime import timedelta
from typing import TYPE_CHECKING

from megarl.launch.rank import join_ranks
from megarl.models.block_fp8 import quantized_names
from megarl.planning.job import Job
from megarl.weight_sync.buckets import flat_buckets

from . import stand_ins
from .fake_gpu import DEVICE, FakeGpu
from .ledger import Ledger, Phase
from .rows import Script

if TYPE_CHECKING:
    from megarl.trainer.trainer import Trainer


def rehearse_rank(job: Job, rank: int, microbatches: int | None) -> tuple[list[Phase], int]:
    """Return the rank's phases, and the bytes that it pins on the host."""
    # These import Megatron, which `stand_ins.import_trainer` must do first.
    from megarl.models.megatron_model import initialize_groups
    from megarl.trainer.trainer import Trainer

    gpu, script, layout = FakeGpu(), Script(job, microbatches), job.layout
    ledger = gpu.ledger
    stand_ins.install(gpu, script, rank, layout.ranks)
    join_ranks(True, 0, job.config.cluster.timeout_minutes)
    initialize_groups(layout, timedelta(minutes=job.config.cluster.timeout_minutes))
    with gpu.running():
        with ledger.phase("build"):
            trainer = Trainer(job, DEVICE)
        for number, (rollout, minibatch_rows) in enumerate(script.rollouts(), 1):
            job.config.train.minibatch_rows = job.config.train.minibatch_rows and minibatch_rows
            job.config.critic.minibatch_rows = None
            with ledger.phase("annotate"):
                annotated = trainer.annotate(rollout, number, 2)
            for minibatch in annotated.minibatches:
                with ledger.phase("update"):
                    trainer.update(annotated, minibatch)
            with ledger.phase("metrics"):
                trainer.metrics(annotated)
            if job.placement.servers and number == 1:
                _give_servers_their_turn(job, trainer, ledger)
    return ledger.phases, ledger.pinned_bytes


def _give_servers_their_turn(job: Job, trainer: "Trainer", ledger: Ledger) -> None:
    """What `WeightSync` has the trainer do, without the transport."""
    from megarl.trainer.gather import stage_tensors

    config, is_shared = job.config, job.placement.is_shared
    quantized = quantized_names(job.model.architecture, config.fp8.rollout_skip) if config.fp8.rollout else frozenset()
    if is_shared:
        with ledger.phase("offload"):
            trainer.offload_state()
    with ledger.phase("push"):
        buckets = flat_buckets(stage_tensors(trainer.policy.model), quantized, config.rollout.bucket_mb * 2**20)
        for _bucket in buckets:  # As in a transport, each is held while the next is gathered.
            pass
        del _bucket
        if is_shared:
            trainer.offload_weights()
    if is_shared:
        with ledger.phase("reload"):
            trainer.reload_state()
            trainer.reload_weights()
