"""Multi-head latent attention (MLA), as in DeepSeek-V3. `attention/latent.py` computes it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.models.blocks.interface import ActivationBytes, Block, Workload
from megarl.models.blocks.self_attention import SelfAttention
from megarl.models.kernels import Kernels
from megarl.models.weight_map import HfRows, LayerWeights, Weight


@dataclass(frozen=True)
class LatentAttention(Block):
    """Attention whose keys and values are expanded from one narrow vector, with a rotary key that all heads share."""

    heads: int
    query_rank: int | None  # None if the queries are projected straight from the hidden state.
    kv_rank: int
    plain_dim: int  # The channels of a query or a key that RoPE leaves alone.
    rotary_dim: int
    value_dim: int
    is_interleaved: bool  # RoPE pairs neighbouring channels, and not those of the two halves.
    softmax_scale: float

    def __str__(self) -> str:
        return f"{self.heads} heads of latent attention"

    @property
    def key_dim(self) -> int:
        return self.plain_dim + self.rotary_dim

    @property
    def softmax_core(self) -> SelfAttention:
        """The attention that the kernel computes. It needs queries, keys and values padded to one size."""
        return SelfAttention(self.heads, self.heads, max(self.key_dim, self.value_dim))

    @property
    def latent_widths(self) -> list[int]:
        """The parts of the down projection's output: the queries' latent, the keys' and values', and the rotary key."""
        return [self.query_rank or 0, self.kv_rank, self.rotary_dim]

    def megatron_options(self, kernels: Kernels) -> dict[str, Any]:
        return self.softmax_core.megatron_options(kernels)

    def weights(self, layer: LayerWeights) -> Iterator[Weight]:
        def source(name: str, rows: int) -> list[HfRows]:
            return [layer.rows(f"self_attn.{name}.weight", rows)]

        hidden, prefix, rank = layer.hidden, "self_attention.", self.query_rank
        yield layer.weight("input_layernorm.weight", [layer.rows("input_layernorm.weight", hidden)])
        # As one weight, the two are in one bucket of a weight sync. SGLang silently drops either if it comes alone.
        down = (source("q_a_proj", rank) if rank else []) + source("kv_a_proj_with_mqa", self.kv_rank + self.rotary_dim)
        yield layer.weight(prefix + "down_proj.weight", down, hidden)
        if rank:
            yield layer.weight(prefix + "query_norm.weight", source("q_a_layernorm", rank))
        queries = source("q_b_proj" if rank else "q_proj", self.heads * self.key_dim)
        yield layer.weight(prefix + "query_proj.weight", queries, rank or hidden, "rows")
        yield layer.weight(prefix + "kv_norm.weight", source("kv_a_layernorm", self.kv_rank))
        yield layer.weight(prefix + "kv_proj.weight", source("kv_b_proj", self._kv_width), self.kv_rank, "rows")
        yield layer.weight(prefix + "out_proj.weight", source("o_proj", hidden), self.heads * self.value_dim, "columns")

    def can_split(self, tp: int) -> bool:
        return self.heads % tp == 0

    def shard_widths(self, tp: int) -> list[int]:
        split = self.heads * self.key_dim, self._kv_width, self.heads * self.value_dim
        return [*filter(None, self.latent_widths[:2]), *(width // tp for width in split)]

    def flops_per_token(self, hidden: int) -> int:
        up = (self.query_rank or hidden) * self.heads * self.key_dim + self.kv_rank * self._kv_width
        return 2 * (hidden * (sum(self.latent_widths) + self.heads * self.value_dim) + up)

    @property
    def flops_per_pair(self) -> int:
        """The forward FLOPs of one query with one key, without the kernel's padding."""
        return 2 * self.heads * (self.key_dim + self.value_dim)

    def kv_cache_values(self, tp: int) -> int:
        """Return the values that a server caches for one token. Each of its `tp` GPUs has the whole latent."""
        return self.kv_rank + self.rotary_dim

    def activation_bytes(self, work: Workload) -> ActivationBytes:
        core = self.softmax_core.activation_bytes(work)
        # The down projection's output, and the input and the output of each norm.
        latents = 3 * work.local_tokens * sum(self.latent_widths) * work.value_bytes
        heads = work.tokens * self.heads / work.layout.tp * work.value_bytes
        unpadded_output = heads * self.value_dim * (self.value_dim < self.key_dim)
        # The projections' outputs, and the keys and values before they are stacked.
        forward = core.forward + heads * (2 * self.key_dim + self.plain_dim + 2 * self.value_dim)
        return replace(core, saved=core.saved + latents + unpadded_output, forward=forward)

    @property
    def _kv_width(self) -> int:
        return self.heads * (self.plain_dim + self.value_dim)
