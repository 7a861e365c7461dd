"""Causal grouped-query self-attention with rotary embeddings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.models.blocks.interface import FUSED_NORM_KEYS, ActivationBytes, Block, Workload
from megarl.models.kernels import Kernels
from megarl.models.weight_map import HfRows, LayerWeights, Weight

# A GPU copies a shared prefix's keys for each row while that makes at most this many copies for each query. Up to
# there it moves fewer bytes than attending to the prefix apart, and merging the results.
KEY_COPIES_PER_QUERY = 2


@dataclass(frozen=True)
class SelfAttention(Block):
    """Grouped-query attention over the whole prefix. With `kv_heads == heads` it is multi-head attention."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False  # The query, key and value projections have biases.
    qk_norm: bool = False  # Each query head and key head goes through an RMSNorm.
    output_bias: bool = False
    output_gate: bool = False  # Each head's output is scaled by the sigmoid of a projection as large as its query.

    def __str__(self) -> str:
        return f"{self.heads} heads, {self.kv_heads} key-value heads"

    @property
    def softmax_core(self) -> "SelfAttention":
        """The attention that the kernel computes, which here is the block's own."""
        return self

    def megatron_options(self, kernels: Kernels) -> dict[str, Any]:
        return {
            "num_attention_heads": self.heads,
            "num_query_groups": self.kv_heads,
            "kv_channels": self.head_dim,
            "add_qkv_bias": self.qkv_bias,
            "qk_layernorm": self.qk_norm,
            "attention_output_gate": self.output_gate,
        }

    def weights(self, layer: LayerWeights) -> Iterator[Weight]:
        norm = "input_layernorm.weight"
        yield layer.weight(norm, [layer.rows(norm, layer.hidden)], key=FUSED_NORM_KEYS[norm])
        yield layer.weight("self_attention.linear_qkv.weight", self._qkv_rows(layer, "weight"), layer.hidden, "rows")
        if self.qkv_bias:
            yield layer.weight("self_attention.linear_qkv.bias", self._qkv_rows(layer, "bias"), None, "rows")
        if self.qk_norm:
            for part in "qk":
                source = layer.rows(f"self_attn.{part}_norm.weight", self.head_dim)
                yield layer.weight(f"self_attention.{part}_layernorm.weight", [source])
        output = layer.rows("self_attn.o_proj.weight", layer.hidden)
        yield layer.weight("self_attention.linear_proj.weight", [output], self.heads * self.head_dim, "columns")
        if self.output_bias:
            yield layer.weight("self_attention.linear_proj.bias", [layer.rows("self_attn.o_proj.bias", layer.hidden)])

    def can_split(self, tp: int) -> bool:
        # With more ranks than key-value heads, several ranks share one.
        splits_kv_heads = self.kv_heads % tp == 0 or tp % self.kv_heads == 0
        return self.heads % tp == 0 and self._qkv_width % tp == 0 and splits_kv_heads

    def shard_widths(self, tp: int) -> list[int]:
        return [self.heads * self.head_dim // tp, self._qkv_width // tp]

    def flops_per_token(self, hidden: int) -> int:
        return 2 * hidden * (self._qkv_width + self.heads * self.head_dim)

    @property
    def flops_per_pair(self) -> int:
        """The forward FLOPs of one query with one key: its score, and its share of the output."""
        return 4 * self.heads * self.head_dim

    def kv_cache_values(self, tp: int) -> int:
        """Return the values that a server caches for one token, on each of its `tp` GPUs."""
        return 2 * math.ceil(self.kv_heads / tp) * self.head_dim

    def activation_bytes(self, work: Workload) -> ActivationBytes:
        memory = _AttentionMemory(self, work)
        return ActivationBytes(memory.saved(), memory.forward(), memory.backward())

    @property
    def _qkv_width(self) -> int:
        return (self.heads * (1 + self.output_gate) + 2 * self.kv_heads) * self.head_dim

    def _qkv_rows(self, layer: LayerWeights, kind: str) -> list[HfRows]:
        """Return Megatron's order of rows: for each key-value head, its queries, any gates, its key and its value."""

        def heads(part: str, first: int, count: int = 1) -> HfRows:
            return layer.rows(f"self_attn.{part}_proj.{kind}", count * self.head_dim, start=first * self.head_dim)

        group, rows = self.heads // self.kv_heads, list[HfRows]()
        for head in range(self.kv_heads):
            if self.output_gate:  # In `q_proj`, each query is followed by its gate.
                rows += (heads("q", 2 * (head * group + n) + is_gate) for is_gate in (0, 1) for n in range(group))
            else:
                rows.append(heads("q", head * group, group))
            rows += heads("k", head), heads("v", head)
        return rows


class _AttentionMemory:
    """The terms of attention's activation memory on one rank, in bytes."""

    def __init__(self, attention: SelfAttention, work: Workload) -> None:
        self._attention, self._work = attention, work
        self._heads = attention.heads // work.layout.tp
        self._kv_heads = math.ceil(attention.kv_heads / work.layout.tp)
        # One token's query and key, and those of all the rank's tokens. A value is as large as a key.
        self._query = self._heads * attention.head_dim * work.value_bytes
        self._key = self._kv_heads * attention.head_dim * work.value_bytes
        self._queries, self._keys = work.tokens * self._query, work.tokens * self._key
        # Ranks that share a key-value head each all-gather the whole QKV projection.
        self._gathers_projection = work.layout.tp > attention.kv_heads
        self._gates = self._queries * attention.output_gate
        self._whole_projection = (self._queries + self._gates) * work.layout.tp + 2 * self._keys * attention.kv_heads
        # A call has either shared prefixes, from any CP rank, or the runs' own keys with their copied prefixes.
        self._keys_in_call = min(work.gathered_keys, work.tokens * max(work.layout.cp, 1 + KEY_COPIES_PER_QUERY))
        self._has_several_calls = work.gathered_keys > work.tokens

    def saved(self) -> float:
        """Count the norm's output, the rotated queries, all CP ranks' keys and values, the output and its LSE."""
        work, queries, keys = self._work, self._queries, self._keys
        saved = work.norm_bytes + 2 * queries + 2 * keys * work.layout.cp + 4 * work.tokens * (self._heads + 2)
        if self._attention.qk_norm:
            # The norms save their inputs: a copy of the queries, and the projection that the keys are a view of.
            projection = self._whole_projection if self._gathers_projection else queries + self._gates + 2 * keys
            saved += queries + projection + 4 * work.tokens * (self._heads + self._kv_heads)
            saved += (queries + keys) * work.zero_centered_norms
        return saved + self._gates * (1 + 4 / work.value_bytes)  # The gated output, and the sigmoid in float32.

    def forward(self) -> float:
        """Count one kernel call's gathered keys and values, and a later call's queries and outputs while they merge."""
        return 2 * self._keys_in_call * self._key + 3 * self._queries * self._has_several_calls

    def backward(self) -> float:
        """Return the largest of the kernel, the projection's all-gather, and the projections' gradients."""
        work = self._work
        kernel = self._flash_backward() if work.uses_flash else self._sdpa_backward()
        kernel += 2 * self._queries  # The gradients of its output and of its queries.
        all_gather = 3 * self._whole_projection if self._gathers_projection else 0
        projections = work.hidden_bytes + self._queries + self._gates + 2 * self._keys
        weight_gradient = work.hidden * (self._query * (1 + self._attention.output_gate) + 2 * self._key)
        return max(kernel, all_gather, projections + weight_gradient)

    def _key_gradients(self) -> float:
        """Count the gradients of all CP ranks' keys and values, and the float32 sum of one of them."""
        return self._keys * self._work.layout.cp * (2 + 4 / self._work.value_bytes)

    def _flash_backward(self) -> float:
        work = self._work
        # The kernel sums the queries' gradient in float32, padded by 128 tokens for each run.
        workspace: float = (work.tokens + 128 * work.query_runs) * (2 * self._query + 4 * self._heads)
        if self._heads > self._kv_heads:  # It holds the keys' and values' gradients once for each query head.
            workspace += 2 * self._keys_in_call * self._query
        gathered = self._keys_in_call * self._key
        # The earlier calls' gradients stay during a call, which gathers its queries, their outputs and gradients.
        workspace += (self._key_gradients() + 4 * self._queries) * self._has_several_calls
        # The gathered keys and values have gradients too. After the kernel, one of those is cast to float32.
        return 4 * gathered + max(workspace, self._key_gradients())

    def _sdpa_backward(self) -> float:
        """Count one block at a time: its keys, values, gradients and mask. All sums are in float32."""
        work = self._work
        mask = max(2**20, 256 * work.longest_row) * self._heads // self._kv_heads * (2 + work.value_bytes)
        sums = self._key_gradients() + (self._keys * work.layout.cp + self._queries) * 4 / work.value_bytes
        return min(work.gathered_keys, max(2**15, work.longest_row)) * self._key * 10 + mask + sums
