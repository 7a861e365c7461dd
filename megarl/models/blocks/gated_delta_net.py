"""Gated delta-net (GDN), the linear attention of Qwen3.5. `attention/gated_delta_net.py` computes it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.models.blocks.interface import ActivationBytes, Block, Workload
from megarl.models.kernels import Kernels
from megarl.models.weight_map import HfRows, LayerWeights, Weight

CHUNK = 64  # fla's kernel passes its state on after this many tokens.


@dataclass(frozen=True)
class GatedDeltaNet(Block):
    """A short causal convolution, and then a state of [key_dim, value_dim] for each head that every token updates."""

    key_heads: int
    heads: int  # Of values. Several share a key head.
    key_dim: int
    value_dim: int
    window: int  # The tokens that the convolution sees.

    flops_per_pair = 0
    softmax_core = None
    is_partly_float32_on_servers = True  # Its decay rates.

    def __str__(self) -> str:
        return f"linear attention with {self.key_heads} key heads"

    @property
    def qkv_widths(self) -> list[int]:
        """The channels of all heads' queries, keys and values."""
        return [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]

    def megatron_options(self, kernels: Kernels) -> dict[str, Any]:
        return {}

    def weights(self, layer: LayerWeights) -> Iterator[Weight]:
        def source(name: str, rows: int) -> HfRows:
            return layer.rows(f"linear_attn.{name}", rows)

        def qkv(name: str) -> list[HfRows]:
            return [replace(source(name, rows), start=n * self.qkv_widths[0]) for n, rows in enumerate(self.qkv_widths)]

        hidden, values, prefix = layer.hidden, self.qkv_widths[2], "self_attention."
        yield layer.weight("input_layernorm.weight", [layer.rows("input_layernorm.weight", hidden)])
        qkvz = [*qkv("in_proj_qkv.weight"), source("in_proj_z.weight", values)]
        yield layer.weight(prefix + "in_proj.weight", qkvz, hidden, "each_source")
        rates = [source(f"in_proj_{part}.weight", self.heads) for part in "ba"]
        yield layer.weight(prefix + "rate_proj.weight", rates, hidden)
        convolution = layer.weight(prefix + "conv_weight", qkv("conv1d.weight"), self.window, "each_source")
        yield replace(convolution, is_convolution=True)
        for name in ("A_log", "dt_bias"):
            yield layer.weight(prefix + name, [source(name, self.heads)])
        yield layer.weight(prefix + "out_norm.weight", [source("norm.weight", self.value_dim)])
        yield layer.weight(prefix + "out_proj.weight", [source("out_proj.weight", hidden)], values, "columns")

    def can_split(self, tp: int) -> bool:
        return self.key_heads % tp == 0

    def shard_widths(self, tp: int) -> list[int]:
        return [width // tp for width in self.qkv_widths]

    def flops_per_token(self, hidden: int) -> int:
        projections = hidden * (sum(self.qkv_widths) + 2 * self.qkv_widths[2] + 2 * self.heads)
        # A token reads the state with its key and its query, and writes it.
        return 2 * (projections + self.window * sum(self.qkv_widths) + 3 * self._state_values)

    def kv_cache_values(self, tp: int) -> int:
        """Return 0, since a server caches a state for each request, and nothing for each token."""
        return 0

    def server_state_bytes(self, tp: int, value_bytes: int) -> int:
        """Return what a server keeps for one request on each of its `tp` GPUs. The delta rule's state is float32."""
        return (4 * self._state_values + value_bytes * (self.window - 1) * sum(self.qkv_widths)) // tp

    def activation_bytes(self, work: Workload) -> ActivationBytes:
        """Estimate the memory with fla's kernel."""
        tp, cp = work.layout.tp, work.layout.cp
        qkv, values = (work.tokens * n / tp * work.value_bytes for n in (sum(self.qkv_widths), self.qkv_widths[2]))
        scores = work.tokens * self.heads / tp * CHUNK * work.value_bytes
        # A tree has at most two pieces for each row, and the kernel saves the state that each starts from.
        states = 2 * work.query_runs * 4 * self._state_values / (tp * cp)
        chunk_states = work.tokens / CHUNK * self._state_values / tp * work.value_bytes
        rates = 4 * (4 * work.local_tokens + 2 * work.tokens / tp) * self.heads
        # The projection's output, the convolution's input and output, the kernel's inputs, and the gated norm's terms.
        saved = work.norm_bytes + 4 * qkv + 5 * values + scores + states + rates
        forward = chunk_states + 3 * values + qkv
        kernel_backward = 2 * chunk_states + 5 * values + qkv
        projection_backward = work.hidden_bytes + (qkv + values) * (1 + work.hidden / work.tokens)
        return ActivationBytes(saved, forward, max(kernel_backward, projection_backward))

    @property
    def _state_values(self) -> int:
        return self.heads * self.key_dim * self.value_dim
