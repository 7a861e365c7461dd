"""Megatron's layer spec, on Transformer Engine's layers or its own local ones, with prefix-tree attention."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.attention.tree import SdpaBlock, tree_attention
from megarl.models.attention.varlen import VarlenPlan, varlen_attention


@dataclass(kw_only=True)
class TreeParams(PackedSeqParams):
    """What attention needs to know about a micro-batch's prefix tree.

    Megatron treats the micro-batch as one packed sequence, and passes this object to every attention module.
    """

    rotation: Callable[[Tensor], Tensor]  # Applies RoPE to [tokens, heads, head_dim].
    plan: list[SdpaBlock] | VarlenPlan = field(default_factory=list)  # Which keys each query sees.


class RMSNorm(torch.nn.RMSNorm):
    """An RMSNorm whose gradient Megatron all-reduces under sequence parallelism.

    Without the mark on its weight, the gradient would be silently wrong.
    """

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class TreeAttention(torch.nn.Module):
    """Megatron's `core_attention` for a prefix tree. Context-parallel ranks all-gather the keys and values."""

    def __init__(self, *, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._context_group = pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, packed_seq_params: TreeParams, **_: Any
    ) -> Tensor:
        """Apply RoPE and attend. `query` is [tokens, heads, head_dim]; `key` and `value` may have fewer heads."""
        tree = packed_seq_params
        query, key = tree.rotation(query), tree.rotation(key)
        key_value = torch.stack([key, value], 1)  # The copy also frees the projection that `value` is a view of.
        if self._context_group.size() > 1:
            key_value = tensor_parallel.gather_from_sequence_parallel_region(key_value, group=self._context_group)
        if isinstance(tree.plan, VarlenPlan):
            return varlen_attention(query, key_value[:, 0], key_value[:, 1], tree.plan)
        return tree_attention(query, key_value[:, 0], key_value[:, 1], tree.plan)


def decoder_spec(model: Architecture, config: Any, virtual_stage: int | None) -> Any:
    """Return Megatron's spec for the layers that this rank holds in one virtual pipeline stage."""
    uses_te = config.transformer_impl == "transformer_engine"
    spec = get_gpt_decoder_block_spec(config, uses_te, normalization="RMSNorm", vp_stage=virtual_stage)
    if not uses_te:
        spec.layer_norm = RMSNorm
    for index, layer_spec in enumerate(spec.layer_specs, get_transformer_layer_offset(config, virtual_stage)):
        layer, modules = model.layers[index], layer_spec.submodules
        attention = modules.self_attention.submodules
        attention.core_attention = TreeAttention
        if uses_te:
            continue
        modules.input_layernorm = modules.pre_mlp_layernorm = RMSNorm
        if layer.attention.qk_norm:
            attention.q_layernorm = attention.k_layernorm = RMSNorm
        if layer.experts:
            # Checkpoints follow Transformer Engine's names, and it fuses this norm only in dense layers.
            modules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    return spec
