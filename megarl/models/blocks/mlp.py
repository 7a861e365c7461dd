"""The two kinds of MLP: one SwiGLU, or a router with many SwiGLU experts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.models.blocks.interface import FUSED_NORM_KEYS, ActivationBytes, Block, Workload
from megarl.models.kernels import Kernels
from megarl.models.weight_map import HfRows, LayerWeights, Weight

_NORM, _HF_NORM = "pre_mlp_layernorm.weight", "post_attention_layernorm.weight"


@dataclass(frozen=True)
class DenseMlp(Block):
    """A SwiGLU MLP without biases."""

    ffn: int  # The intermediate size.

    def __str__(self) -> str:
        return f"an MLP of {self.ffn}"

    def megatron_options(self, kernels: Kernels) -> dict[str, Any]:
        return {"ffn_hidden_size": self.ffn}

    def weights(self, layer: LayerWeights) -> Iterator[Weight]:
        yield layer.weight(_NORM, [layer.rows(_HF_NORM, layer.hidden)], key=FUSED_NORM_KEYS[_NORM])
        gate_and_up, down = _swiglu_rows(layer, "mlp", self.ffn)
        yield layer.weight("mlp.linear_fc1.weight", gate_and_up, layer.hidden, "each_source")
        yield layer.weight("mlp.linear_fc2.weight", down, self.ffn, "columns")

    def can_split(self, tp: int) -> bool:
        return self.ffn % tp == 0

    def shard_widths(self, tp: int) -> list[int]:
        return [self.ffn // tp]

    def flops_per_token(self, hidden: int) -> int:
        return 2 * hidden * 3 * self.ffn

    def activation_bytes(self, work: Workload) -> ActivationBytes:
        tp = work.layout.tp
        # The norm's input and output, the outputs of the gate and up projections, and the activation's output.
        saved = 2 * work.residual_bytes + 3 * work.tokens * self.ffn / tp * work.value_bytes
        # The gradients of the first projection's output and weight, and its all-gathered input.
        temporary = 2 * (work.tokens + work.hidden) * self.ffn / tp * work.value_bytes + work.hidden_bytes
        return ActivationBytes(saved, temporary, temporary)


@dataclass(frozen=True)
class MixtureOfExperts(Block):
    """SwiGLU experts behind a softmax top-k router. Expert parallelism spreads them; each stays whole."""

    count: int
    per_token: int  # The router's k.
    ffn: int  # The intermediate size of one expert.
    normalize: bool  # The chosen experts' probabilities are rescaled to sum to 1.

    def __str__(self) -> str:
        return f"experts of {self.ffn}"

    def megatron_options(self, kernels: Kernels) -> dict[str, Any]:
        return {
            "num_moe_experts": self.count,
            "moe_router_topk": self.per_token,
            "moe_router_pre_softmax": not self.normalize,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_ffn_hidden_size": self.ffn,
            "moe_grouped_gemm": kernels.te,
            "moe_permute_fusion": kernels.te and kernels.gpu_fusions,
            "expert_tensor_parallel_size": 1,
        }

    def weights(self, layer: LayerWeights) -> Iterator[Weight]:
        yield layer.weight(_NORM, [layer.rows(_HF_NORM, layer.hidden)])
        yield layer.weight("mlp.router.weight", [layer.rows("mlp.gate.weight", self.count)], layer.hidden)
        for expert in range(self.count):
            gate_and_up, down = _swiglu_rows(layer, f"mlp.experts.{expert}", self.ffn)
            for name, sources, columns in (
                ("linear_fc1.weight", gate_and_up, layer.hidden),
                ("linear_fc2.weight", down, self.ffn),
            ):
                yield layer.weight(name, sources, columns, key=f"mlp.experts.experts.{name}", expert=expert)

    def can_split(self, tp: int) -> bool:
        return True

    def shard_widths(self, tp: int) -> list[int]:
        return [self.ffn]

    def flops_per_token(self, hidden: int) -> int:
        return 2 * hidden * (3 * self.ffn * self.per_token + self.count)

    def activation_bytes(self, work: Workload) -> ActivationBytes:
        routed_tokens = work.expert_load * work.local_tokens * self.per_token
        routing = 9 * work.local_tokens * self.count  # Megatron keeps the last routing after the pass, too.
        router = routing + 40 * work.local_tokens * self.per_token
        saved = 2 * work.residual_bytes + router + routed_tokens * (work.hidden + 3 * self.ffn) * work.value_bytes
        # Routed tokens are copied as they are permuted, exchanged, computed and combined.
        temporary = (4 * routed_tokens + 2 * self.ffn) * work.hidden * work.value_bytes
        return ActivationBytes(saved, temporary, temporary, idle=routing)


def _swiglu_rows(layer: LayerWeights, module: str, ffn: int) -> tuple[list[HfRows], list[HfRows]]:
    """Return the sources of Megatron's two projections: gate and up together, and down."""
    gate_and_up = [layer.rows(f"{module}.{part}_proj.weight", ffn) for part in ("gate", "up")]
    return gate_and_up, [layer.rows(f"{module}.down_proj.weight", layer.hidden)]
