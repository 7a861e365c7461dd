"""Moves buckets between the trainer's ranks, to those that pass them on to the servers.

Both classes do their planning once. Each push iterates over one again, which runs collectives: every rank must do so,
and to the end.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.core.records import TensorSpec
from megarl.models.megatron_model import Model
from megarl.models.weight_map import Weight
from megarl.planning.job import Job
from megarl.trainer.gather import FlatGather, gather_on_lead, hf_tensors, is_stage_lead
from megarl.weight_sync.buckets import Bucket, BucketFormat
from megarl.weight_sync.packing import pack
from megarl.weight_sync.schedule import Round, lead_gathers, shared_rounds


class Packed(NamedTuple):
    """Weights that are ready for a server."""

    specs: list[TensorSpec]
    flat: Tensor  # [bytes], uint8: the tensors end to end, in the order of `specs`.


class LeadExchange:
    """Yields a pipeline stage's buckets on its lead rank, and nothing on the others."""

    def __init__(self, job: Job, model: Model) -> None:
        form, stage = BucketFormat.of(job.config, model.architecture, job.dtype), _own_stage()
        parameters, self._device = dict(model.weights()), model.device
        self._steps = [
            (gather_on_lead(model, parameters, _weights_of(buckets)), buckets if is_stage_lead() else ())
            for buckets in lead_gathers(model.architecture, model.layout, form, stage)
        ]

    def __iter__(self) -> Iterator[Packed]:
        for gather, buckets in self._steps:
            shards = gather.run()
            for bucket in buckets:
                yield Packed(bucket.specs, pack(bucket, hf_tensors(bucket.weights, shards), self._device))
            del shards  # Before the next ones are allocated.


class _Step(NamedTuple):
    """One rank's part in a round."""

    gather: FlatGather
    outgoing: list[Bucket]  # For each rank of its pipeline.
    incoming: list[Bucket]  # From each rank of its pipeline.
    only_stage: int | None


class SharedExchange:
    """Yields on every rank, round by round, the weights that the server on its device needs.

    In a round, a rank first gathers from its own stage what the ranks of its pipeline need of that stage, and packs
    it. The ranks of each pipeline then swap their buckets. So all stages, replicas and expert ranks send at once, and
    no collective spans more than one of Megatron's tensor-, expert- or pipeline-parallel groups.
    """

    def __init__(self, job: Job, model: Model) -> None:
        layout, placement, parts = model.layout, job.placement, job.placement.server_ep
        stage, stage_size = _own_stage(), layout.ranks // layout.pp
        parameters, self._device = dict(model.weights()), model.device
        self._pipeline = parallel_state.get_pipeline_model_parallel_group()
        # SGLang gives each part of the experts to consecutive TP ranks.
        part_of = {
            rank: tp_rank * parts // placement.server_tp
            for server in range(len(placement.servers))
            for tp_rank, rank in enumerate(placement.ranks_beside(server))
        }

        def pipeline_of(rank: int) -> range:
            return range(rank % stage_size, layout.ranks, stage_size)

        def plan(round_: Round) -> _Step:
            def outgoing(sender: int) -> list[Bucket]:
                return [round_.bucket(stage, part_of.get(rank)) for rank in pipeline_of(sender)]

            gather = FlatGather(model, parameters, round_.of_experts, lambda rank: _weights_of(outgoing(rank)))
            incoming = [round_.bucket(source, part_of.get(dist.get_rank())) for source in range(layout.pp)]
            return _Step(gather, outgoing(dist.get_rank()), incoming, round_.only_stage)

        assert list(pipeline_of(dist.get_rank())) == dist.get_process_group_ranks(self._pipeline)
        form = BucketFormat.of(job.config, model.architecture, job.dtype)
        self._steps = [plan(round_) for round_ in shared_rounds(model.architecture, layout, form, parts)]

    def __iter__(self) -> Iterator[Packed]:
        for step in self._steps:
            # The buckets stay aligned when they are joined, since FP8 weights come in whole blocks.
            yield Packed([spec for bucket in step.incoming for spec in bucket.specs], self._run(step))

    def _run(self, step: _Step) -> Tensor:
        sent, sizes = self._pack(step), [bucket.nbytes for bucket in step.incoming]
        if self._pipeline.size() == 1:
            return sent
        is_source = step.only_stage == self._pipeline.rank()
        flat = sent if is_source else torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
        if step.only_stage is None:
            dist.all_to_all_single(flat, sent, sizes, [bucket.nbytes for bucket in step.outgoing], self._pipeline)
        else:
            dist.broadcast(flat, dist.get_global_rank(self._pipeline, step.only_stage), self._pipeline)
        return flat

    def _pack(self, step: _Step) -> Tensor:
        """Return the outgoing buckets end to end. One that is broadcast is there only once."""
        shards = step.gather.run()
        packed = {b: pack(b, hf_tensors(b.weights, shards), self._device) for b in dict.fromkeys(step.outgoing)}
        if step.only_stage is not None or len(step.outgoing) == 1:
            return packed[step.outgoing[0]]
        return torch.cat([packed[bucket] for bucket in step.outgoing])


def _own_stage() -> int:
    return int(parallel_state.get_pipeline_model_parallel_rank())


def _weights_of(buckets: Sequence[Bucket]) -> list[Weight]:
    """Return the weights of the distinct buckets."""
    return [weight for bucket in dict.fromkeys(buckets) for weight in bucket.weights]
