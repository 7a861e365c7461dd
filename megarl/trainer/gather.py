"""Gathering a pipeline stage's sharded weights, many in one collective, for the export and the weight sync."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, product

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.checkpoint.weights import join_shards, to_hf
from megarl.models.lora import adapter_table
from megarl.models.megatron_model import Model
from megarl.models.stage_weights import cut_by_size, experts_per_rank, stage_weights
from megarl.models.weight_map import Weight

type Shards = dict[Weight, list[Tensor]]  # Each weight's shards, as `join_shards` takes them.

_EXPORT_PARAMETERS = 2**27  # An export gathers this many at a time.


class FlatGather:
    """One all-to-all within a tensor- or expert-parallel group, which gives each rank the weights that it wants.

    The sizes are worked out here, and `run` can be called again after every update. A rank is not sent what it already
    holds, and if that leaves nothing to send in the whole group, there is no collective. Any adapters are merged in.
    """

    def __init__(
        self,
        model: Model,
        parameters: Mapping[Weight, Tensor],
        of_experts: bool,
        wanted_by: Callable[[int], Sequence[Weight]],
    ) -> None:
        """`wanted_by(rank)` lists the weights that a global rank wants: only experts, or else none of them."""
        self._model, self._parameters = model, parameters
        self._device, self._dtype = model.device, model.config.params_dtype
        self._group = (
            parallel_state.get_expert_model_parallel_group()
            if of_experts
            else parallel_state.get_tensor_model_parallel_group()
        )
        wanted = [wanted_by(rank) for rank in dist.get_process_group_ranks(self._group)]
        own, peers = self._group.rank(), range(len(wanted))
        per_rank = experts_per_rank(model.architecture, model.layout.ep)

        def holders(weight: Weight, receiver: int) -> Sequence[int]:
            if weight.expert is not None:
                return [weight.expert // per_rank]
            return [receiver] if weight.split == "none" else peers

        def route(sender: int, receiver: int) -> list[Weight]:
            return [w for w in wanted[receiver] if sender != receiver and sender in holders(w, receiver)]

        def shard_shape(weight: Weight) -> Sequence[int]:
            return weight.shape if of_experts else parameters[weight].shape

        self._own_rank, self._holders = own, {weight: holders(weight, own) for weight in wanted[own]}
        self._is_collective = any(sender != peer for peer in peers for w in wanted[peer] for sender in holders(w, peer))
        sent, received = [route(own, peer) for peer in peers], [route(peer, own) for peer in peers]
        self._sent = list(chain(*sent))
        self._received = {(weight, peer): shard_shape(weight) for peer in peers for weight in received[peer]}
        self._sent_sizes, self._received_sizes = (
            [sum(math.prod(shard_shape(weight)) for weight in weights) for weights in side] for side in (sent, received)
        )

    def run(self) -> Shards:
        """Return the current shards of the weights that this rank wants. Every rank of the group must call this."""
        received = self._exchange() if self._is_collective else {}
        return {
            weight: [self._shard(weight) if n == self._own_rank else received[weight, n] for n in holders]
            for weight, holders in self._holders.items()
        }

    def _shard(self, weight: Weight) -> Tensor:
        return self._model.merged(weight, self._parameters[weight])

    def _exchange(self) -> dict[tuple[Weight, int], Tensor]:
        flat = torch.empty(sum(self._received_sizes), dtype=self._dtype, device=self._device)
        sent = torch.cat([self._shard(weight).flatten() for weight in self._sent]) if self._sent else flat.new_empty(0)
        dist.all_to_all_single(flat, sent, self._received_sizes, self._sent_sizes, self._group)
        pieces = flat.split([math.prod(shape) for shape in self._received.values()])
        return {key: piece.view(shape) for (key, shape), piece in zip(self._received.items(), pieces, strict=True)}


def is_stage_lead() -> bool:
    """Return whether this is the first rank of its pipeline stage, on which the stage's weights are gathered."""
    return dist.get_rank() == _stage_lead()


def gather_on_lead(model: Model, parameters: Mapping[Weight, Tensor], weights: Sequence[Weight]) -> FlatGather:
    """Return the gather that gives these weights to the stage's lead. Only the lead's replica takes part in it."""
    lead = _stage_lead()
    return FlatGather(model, parameters, weights[0].expert is not None, lambda rank: weights if rank == lead else ())


def hf_tensors(weights: Sequence[Weight], shards: Shards) -> Iterator[tuple[str, Tensor]]:
    """Yield the Hugging Face tensors of gathered weights with their names, joining one weight at a time."""
    for weight in weights:
        yield from to_hf(weight, join_shards(weight, shards[weight]))


def stage_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """On a stage's lead, yield the stage's weights, unsharded and under their Hugging Face names.

    Every rank of the stage must exhaust the iterator, though the others get nothing from it.
    """
    parameters = dict(model.weights())
    stage = stage_weights(model.architecture, model.layout, parallel_state.get_pipeline_model_parallel_rank())
    for kind in (stage.embedding, stage.dense, stage.experts, stage.head):
        for weights in cut_by_size(kind, lambda weight: math.prod(weight.shape), _EXPORT_PARAMETERS):
            gather = gather_on_lead(model, parameters, weights)
            yield from hf_tensors(weights if is_stage_lead() else (), gather.run())


def gather_adapters(model: Model) -> dict[Weight, Tensor]:
    """Return every adapter's factors in rank 0's host memory, and nothing on the other ranks, which must call this."""
    assert model.lora
    table, parameters = adapter_table(model.architecture, model.lora), dict(model.parameters())
    stages = [stage_weights(model.architecture, model.layout, stage) for stage in range(model.layout.pp)]
    own, factors = parallel_state.get_pipeline_model_parallel_rank(), dict[Weight, Tensor]()
    pipeline = parallel_state.get_pipeline_model_parallel_group()
    for stage, of_experts in product(range(len(stages)), (False, True)):
        bases = stages[stage].experts if of_experts else stages[stage].dense
        weights = [weight for base in bases for adapter in table.get(base, ()) for weight in (adapter.a, adapter.b)]
        shards = gather_on_lead(model, parameters, weights).run() if weights and stage == own else {}
        if not weights or not is_stage_lead() or own not in (0, stage):
            continue
        sizes = [math.prod(weight.shape) for weight in weights]
        if stage == own:
            flat = torch.cat([shards[weight][0].flatten() for weight in weights])
        else:
            flat = torch.empty(sum(sizes), dtype=model.config.params_dtype, device=model.device)
            dist.recv(flat, dist.get_global_rank(pipeline, stage))
        if own:
            dist.send(flat, 0)
        else:
            parts = zip(weights, flat.cpu().split(sizes), strict=True)
            factors |= {weight: part.view(weight.shape) for weight, part in parts}
    return factors


def _stage_lead() -> int:
    return dist.get_global_rank(parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True), 0)
