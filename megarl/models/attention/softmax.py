"""Softmax attention over a prefix tree, across context-parallel ranks, on any kernel."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from megarl.models.attention.cpu import CpuPlan, cpu_attention
from megarl.models.attention.tree import tree_attention
from megarl.models.attention.varlen import VarlenPlan, varlen_attention
from megarl.models.tree_params import TreeParams


class TreeAttention(torch.nn.Module):
    """Megatron's `core_attention` for a prefix tree."""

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
        return attend(query, key_value, tree, self._context_group)


def attend(query: Tensor, key_value: Tensor, tree: TreeParams, context_group: Any) -> Tensor:
    """Return the attention output, shaped like `query`. `key_value` is [tokens, 2, kv_heads, head_dim].

    Context-parallel ranks all-gather the keys and values.
    """
    if context_group.size() > 1:
        key_value = tensor_parallel.gather_from_sequence_parallel_region(key_value, group=context_group)
    if isinstance(tree.plan, VarlenPlan):
        return varlen_attention(query, key_value[:, 0], key_value[:, 1], tree.plan)
    if isinstance(tree.plan, CpuPlan):
        return cpu_attention(query, key_value[:, 0], key_value[:, 1], tree.plan)
    return tree_attention(query, key_value[:, 0], key_value[:, 1], tree.plan)
