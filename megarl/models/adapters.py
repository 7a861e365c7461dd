"""Running low-rank adapters beside Megatron's linear layers, local or of Transformer Engine, as forward hooks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from megarl.models.lora import Adapter
from megarl.models.low_rank import LowRankUpdate
from megarl.models.weight_map import Weight

_EXPERT_MARKS = ("allreduce", "tensor_model_parallel", "partition_dim", "partition_stride")


class WeightAdapters(torch.nn.Module):
    """The adapters of one Megatron weight, which compute what this rank adds to that layer's output."""

    def __init__(
        self, base: Weight, shard: Tensor, adapters: tuple[Adapter, ...], scale: float, sequence_parallel: bool
    ) -> None:
        super().__init__()
        self.base, self.is_on, self._adapters, self._sequence_parallel = base, True, adapters, sequence_parallel
        self._group = parallel_state.get_tensor_model_parallel_group()
        parts = base.shard(self._group.rank(), self._group.size())
        self._update = LowRankUpdate(base, adapters, scale, parts, shard.device)

        def factor(weight: Weight, is_used_in_part: bool) -> torch.nn.Parameter:
            parameter = torch.nn.Parameter(shard.new_zeros(weight.shape))
            # Megatron goes by these marks to sum a gradient over the ranks. Without them it would be silently wrong.
            if base.expert is not None:
                vars(parameter).update({name: value for name, value in vars(shard).items() if name in _EXPERT_MARKS})
            elif is_used_in_part:
                vars(parameter)["sum_gradients_across_tp_domain"] = True
            else:
                vars(parameter)["sequence_parallel"] = sequence_parallel
            return parameter

        self.a = torch.nn.ParameterList(factor(adapter.a, base.split == "columns") for adapter in adapters)
        self.b = torch.nn.ParameterList(factor(each.b, base.split in ("rows", "each_source")) for each in adapters)

    def weights(self) -> list[tuple[Weight, torch.nn.Parameter]]:
        """Return each factor with its entry in the adapter table."""
        triples = zip(self._adapters, self.a, self.b, strict=True)
        return [pair for adapter, a, b in triples for pair in ((adapter.a, a), (adapter.b, b))]

    def merged(self, shard: Tensor) -> Tensor:
        """Return a copy of this rank's shard of the weight, with the adapters added."""
        return self._update.merged(shard, list(self.a), list(self.b)).to(shard.dtype)

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Return the layer's `outputs` with the update added. Only vectors of the adapters' rank cross the network."""
        a, b = self._update.factors(list(self.a), list(self.b))
        narrow = self._exchange(F.linear(inputs, a)).flatten(0, -2)
        return torch.addmm(outputs.flatten(0, -2), narrow, b.T, alpha=self._update.scale).view(outputs.shape)

    def _exchange(self, narrow: Tensor) -> Tensor:
        """Do what the layer itself does between the tensor-parallel ranks."""
        if self.base.split == "none":
            return narrow
        if self.base.split == "columns":
            whole = tensor_parallel.reduce_from_tensor_model_parallel_region
            by_token = tensor_parallel.reduce_scatter_to_sequence_parallel_region
        else:
            whole = tensor_parallel.copy_to_tensor_model_parallel_region
            by_token = tensor_parallel.gather_from_sequence_parallel_region
        exchanged: Tensor = (by_token if self._sequence_parallel else whole)(narrow, group=self._group)
        return exchanged


def hook_adapters(layer: Any, adapters: Sequence[WeightAdapters]) -> None:
    """Add the adapters to a linear layer's output. Only a grouped matmul has several: one for each of its experts."""
    layer.register_forward_hook(partial(_add_updates, adapters))


def _add_updates(adapters: Sequence[WeightAdapters], layer: Any, arguments: tuple[Any, ...], result: Any) -> Any:
    if not adapters[0].is_on:
        return result
    (inputs, *tokens_per_expert), (outputs, bias) = arguments, result
    if tokens_per_expert:
        triples = zip(adapters, inputs.split(tokens_per_expert[0]), outputs.split(tokens_per_expert[0]), strict=True)
        return torch.cat([own(own_inputs, own_outputs) for own, own_inputs, own_outputs in triples]), bias
    if (scale := getattr(layer, "layer_norm_weight", None)) is not None:  # Transformer Engine has fused the norm.
        normed = F.rms_norm(inputs, scale.shape, None if layer.zero_centered_gamma else scale, layer.eps)
        inputs = torch.addcmul(normed, normed, scale) if layer.zero_centered_gamma else normed
    return adapters[0](inputs, outputs), bias
