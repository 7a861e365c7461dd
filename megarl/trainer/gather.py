"""Gathering a sharded model into Hugging Face tensors, one at a time, for the export and the weight sync."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.checkpoint.weights import join_shards, to_hf
from megarl.models.megatron_model import Model
from megarl.models.weight_table import weight_table


def is_stage_lead() -> bool:
    """Return whether this is the first rank of its pipeline stage, on which the stage's weights are gathered."""
    replica = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    return bool(parallel_state.get_tensor_model_parallel_rank() == replica == 0)


def stage_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Yield this pipeline stage's weights, unsharded and under their Hugging Face names.

    Every rank of the stage must exhaust the iterator. Only the stage's lead gets data; the others get meta tensors.
    """
    experts = {(w.layer, w.expert, w.name): w for w in weight_table(model.architecture) if w.expert is not None}
    for weight, parameter in model.parameters():
        if getattr(parameter, "shared", False):  # The last stage's copy of a tied embedding.
            continue
        entries, tensors = [weight], [parameter.data]
        if weight.expert is not None and model.architecture.experts:
            count = model.architecture.experts.count
            per_rank = count // model.layout.ep
            entries = [experts[weight.layer, n, weight.name] for n in range(weight.expert % per_rank, count, per_rank)]
            if parallel_state.get_expert_data_parallel_rank() == 0:
                tensors = _gather(parameter.data, parallel_state.get_expert_model_parallel_group())
        elif weight.split != "none" and parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0:
            shards = _gather(parameter.data, parallel_state.get_tensor_model_parallel_group())
            tensors = [join_shards(weight, shards)] if shards else []
        if is_stage_lead():
            for entry, tensor in zip(entries, tensors, strict=True):
                yield from to_hf(entry, tensor)
        else:
            for name, shape in (item for entry in entries for item in entry.hf_shapes.items()):
                yield name, torch.empty(shape, dtype=parameter.dtype, device="meta")


def _gather(tensor: Tensor, group: Any) -> list[Tensor]:
    """Return every rank's tensor on the group's first rank, and an empty list on the others."""
    if group.size() == 1:
        return [tensor]
    tensors = [torch.empty_like(tensor) for _ in range(group.size())] if group.rank() == 0 else None
    dist.gather(tensor, tensors, dist.get_global_rank(group, 0), group)
    return tensors or []
