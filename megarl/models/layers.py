"""The layer spec: Transformer Engine's layers or Megatron's local ones, with the tree's attention plugged in."""

from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from megarl.models.attention.tree import Block, tree_attention
from megarl.models.attention.varlen import Runs, varlen_attention
from megarl.models.rope import rotate


@dataclass
class TreeParams(PackedSeqParams):
    """Megatron sees one packed sequence, and hands this to every attention module."""

    plan: list[Block] | Runs = field(default_factory=list)
    rotation: tuple[Tensor, ...] = ()


class RMSNorm(torch.nn.RMSNorm):
    """Marked so that its gradient is summed under sequence parallelism; unmarked, it is silently wrong."""

    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel


class TreeAttention(torch.nn.Module):
    """The core attention. Under context parallelism every rank gathers all keys and values."""

    def __init__(self, *, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._rotate: Any = _rotate_fused if _uses_te(config) else rotate
        self._context_group = pg_collection.cp

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, packed_seq_params: TreeParams, **_: Any
    ) -> Tensor:
        tree = packed_seq_params
        query, key = self._rotate(query, *tree.rotation), self._rotate(key, *tree.rotation)
        both = torch.stack([key, value], 1)  # Also lets go of the projection that `value` is a view of.
        if self._context_group.size() > 1:
            both = tensor_parallel.gather_from_sequence_parallel_region(both, group=self._context_group)
        if isinstance(tree.plan, Runs):
            return varlen_attention(query, both[:, 0], both[:, 1], tree.plan)
        return tree_attention(query, both[:, 0], both[:, 1], tree.plan)


def block_spec(config: Any, virtual_stage: int | None) -> Any:
    spec = get_gpt_decoder_block_spec(config, _uses_te(config), normalization="RMSNorm", vp_stage=virtual_stage)
    layers = [layer_spec.submodules for layer_spec in spec.layer_specs]
    for layer in layers:
        layer.self_attention.submodules.core_attention = TreeAttention
    if _uses_te(config):
        return spec
    spec.layer_norm = RMSNorm
    for layer in layers:
        layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
        if config.qk_layernorm:
            attention = layer.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = RMSNorm
        if config.num_moe_experts:
            # Transformer Engine fuses this norm only in dense layers; checkpoints follow its names.
            layer.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
    return spec


def _uses_te(config: Any) -> bool:
    return bool(config.transformer_impl == "transformer_engine")


def _rotate_fused(heads: Tensor, angles: Tensor) -> Tensor:
    """As one sequence whose table has a line for each token."""
    from megatron.core.extensions.transformer_engine import fused_apply_rotary_pos_emb

    rotated: Tensor = fused_apply_rotary_pos_emb(heads[:, None], angles)
    return rotated[:, 0]
