"""Multi-head latent attention over a prefix tree, as the `self_attention` of a Megatron layer.

Megatron's own module counts positions along the packed sequence, and on local layers does not sum the rotary key's
gradient over the tensor-parallel ranks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.models.attention.projections import Projections
from megarl.models.attention.softmax import attend
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.norm import RMSNorm
from megarl.models.tree_params import TreeParams

_LATENT_EPSILON = 1e-6  # transformers gives the latent norms this, whatever the config says.


class TreeLatentAttention(torch.nn.Module):
    """Every tensor-parallel rank computes the latents of its own tokens, and expands them all for its own heads."""

    def __init__(self, config: Any, block: LatentAttention, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._block, self._context_group = block, pg_collection.cp
        self._projections = build = Projections(config, pg_collection.tp)
        hidden, heads = config.hidden_size, block.heads
        self.down_proj = build.replicated(hidden, sum(block.latent_widths))
        self.query_norm = RMSNorm(config, block.query_rank, _LATENT_EPSILON) if block.query_rank else None
        self.query_proj = build.column_parallel(block.query_rank or hidden, heads * block.key_dim)
        self.kv_norm = RMSNorm(config, block.kv_rank, _LATENT_EPSILON)
        self.kv_proj = build.column_parallel(block.kv_rank, heads * (block.plain_dim + block.value_dim))
        self.out_proj = build.row_parallel(heads * block.value_dim, hidden)

    def forward(self, hidden: Tensor, *, packed_seq_params: TreeParams, **_: Any) -> tuple[Tensor, None]:
        """Return the output and no bias. `hidden` and the output are [this rank's tokens, 1, hidden]."""
        block, tree = self._block, packed_seq_params
        query_latent, kv_latent, rotary_key = self.down_proj(hidden)[0].split(block.latent_widths, -1)
        query = self._query(self.query_norm(query_latent) if self.query_norm else hidden, tree)
        key_value = self._key_value(self.kv_norm(kv_latent), rotary_key.contiguous(), tree)
        output = attend(query, key_value, tree, self._context_group)[..., : block.value_dim]
        return self.out_proj(output.flatten(1)[:, None])[0], None

    def _query(self, latent: Tensor, tree: TreeParams) -> Tensor:
        """Return [tokens, this rank's heads, the kernel's head_dim]."""
        block = self._block
        query = self.query_proj(latent)[0][:, 0].unflatten(1, (-1, block.key_dim))
        plain, rotary = query.split([block.plain_dim, block.rotary_dim], -1)
        query = self._padded(torch.cat([plain, self._rotated(rotary, tree)], -1))
        # The kernels scale the scores by the padded size, and know nothing of YaRN.
        correction: float = block.softmax_scale / query.shape[-1] ** -0.5
        return query if correction == 1 else query * correction

    def _key_value(self, latent: Tensor, rotary_key: Tensor, tree: TreeParams) -> Tensor:
        """Return [tokens, 2, this rank's heads, the kernel's head_dim]."""
        block = self._block
        expanded = self.kv_proj(latent)[0][:, 0].unflatten(1, (-1, block.plain_dim + block.value_dim))
        plain, value = expanded.split([block.plain_dim, block.value_dim], -1)
        rotary = self._rotated(self._projections.share_with_all_heads(rotary_key), tree)
        key = torch.cat([plain, rotary.expand(-1, plain.shape[1], -1)], -1)
        return torch.stack([self._padded(key), self._padded(value)], 1)

    def _rotated(self, heads: Tensor, tree: TreeParams) -> Tensor:
        if self._block.is_interleaved:  # Queries and keys are reordered alike, which leaves their scores unchanged.
            heads = heads.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return tree.rotation(heads)

    def _padded(self, heads: Tensor) -> Tensor:
        missing = self._block.softmax_core.head_dim - heads.shape[-1]
        return F.pad(heads, (0, missing)) if missing else heads
