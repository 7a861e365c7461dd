"""The two kinds of MLP: one SwiGLU, or a router with many SwiGLU experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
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
        yield from _split_swiglu(layer, "mlp", "mlp", self.ffn)

    def can_split(self, tp: int) -> bool:
        return self.ffn % tp == 0

    def shard_widths(self, tp: int) -> list[int]:
        return [self.ffn // tp]

    def flops_per_token(self, hidden: int) -> int:
        return 2 * hidden * 3 * self.ffn

    def activation_bytes(self, work: Workload) -> ActivationBytes:
        tp = work.layout.tp
        # The norm's input and output, the outputs of the gate and up projections, and the activation's output.
        saved = work.residual_bytes + work.norm_bytes + 3 * work.tokens * self.ffn / tp * work.value_bytes
        # The gradients of the first projection's output and weight, and its all-gathered input.
        temporary = 2 * (work.tokens + work.hidden) * self.ffn / tp * work.value_bytes + work.hidden_bytes
        return ActivationBytes(saved, temporary, temporary)


@dataclass(frozen=True)
class SigmoidRouting:
    """DeepSeek-V3's routing. Scores are sigmoids, and a frozen bias is added to them only to choose the experts."""

    groups: int  # The experts are in this many groups, and a group's score is the sum of its two best.
    groups_per_token: int  # A token's experts all come from this many of the best groups.
    scale: float  # It multiplies the chosen experts' weights.


@dataclass(frozen=True)
class SharedExpert:
    """A SwiGLU that every token goes through, besides its own experts. Tensor parallelism splits it."""

    ffn: int
    hf_name: str
    is_gated: bool = False  # Its output is scaled by the sigmoid of one more projection.


@dataclass(frozen=True)
class MixtureOfExperts(Block):
    """SwiGLU experts behind a top-k router. Expert parallelism spreads them; each stays whole."""

    count: int
    per_token: int  # The router's k.
    ffn: int  # The intermediate size of one expert.
    normalize: bool  # The chosen experts' probabilities are rescaled to sum to 1.
    sigmoid: SigmoidRouting | None = None  # With None, the scores are a softmax.
    shared: SharedExpert | None = None

    def __str__(self) -> str:
        return f"experts of {self.ffn}" + (f" with a shared one of {self.shared.ffn}" if self.shared else "")

    @property
    def is_partly_float32_on_servers(self) -> bool:
        return self.sigmoid is not None  # GLM's router.

    def megatron_options(self, kernels: Kernels) -> dict[str, Any]:
        return {
            "num_moe_experts": self.count,
            "moe_router_topk": self.per_token,
            "moe_router_pre_softmax": not self.normalize,
            "moe_shared_expert_intermediate_size": self.shared and self.shared.ffn,
            "moe_shared_expert_gate": bool(self.shared and self.shared.is_gated),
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
        if self.sigmoid:
            bias = layer.rows("mlp.gate.e_score_correction_bias", self.count)
            yield replace(layer.weight("mlp.router.selection_bias", [bias]), is_frozen=True)
        if shared := self.shared:
            yield from _split_swiglu(layer, "mlp.shared_experts", f"mlp.{shared.hf_name}", shared.ffn)
            if shared.is_gated:
                gate = layer.rows(f"mlp.{shared.hf_name}_gate.weight", 1)
                yield layer.weight("mlp.shared_experts.gate_weight", [gate], layer.hidden)
        for expert in range(self.count):
            gate_and_up, down = _swiglu_rows(layer, f"mlp.experts.{expert}", self.ffn)
            for name, sources, columns in (
                ("linear_fc1.weight", gate_and_up, layer.hidden),
                ("linear_fc2.weight", down, self.ffn),
            ):
                yield layer.weight(name, sources, columns, key=f"mlp.experts.experts.{name}", expert=expert)

    def can_split(self, tp: int) -> bool:
        return self._shared_ffn % tp == 0

    def shard_widths(self, tp: int) -> list[int]:
        return [self.ffn, self._shared_ffn // tp] if self.shared else [self.ffn]

    def flops_per_token(self, hidden: int) -> int:
        return 2 * hidden * (3 * (self.ffn * self.per_token + self._shared_ffn) + self.count)

    def activation_bytes(self, work: Workload) -> ActivationBytes:
        routed_tokens = work.expert_load * work.local_tokens * self.per_token
        routing = 9 * work.local_tokens * self.count  # Megatron keeps the last routing after the pass, too.
        router = routing + 40 * work.local_tokens * self.per_token
        saved: float = work.residual_bytes + work.norm_bytes + router
        saved += routed_tokens * (work.hidden + 3 * self.ffn) * work.value_bytes
        # Routed tokens are copied as they are permuted, exchanged, computed and combined.
        temporary = (4 * routed_tokens + 2 * self.ffn) * work.hidden * work.value_bytes
        if self.shared:  # Its output waits for the experts', and a gate saves it too.
            saved += 3 * work.tokens * self.shared.ffn / work.layout.tp * work.value_bytes
            saved += work.residual_bytes * self.shared.is_gated
            temporary = max(temporary + work.residual_bytes, DenseMlp(self.shared.ffn).activation_bytes(work).backward)
        return ActivationBytes(saved, temporary, temporary, idle=routing)

    @property
    def _shared_ffn(self) -> int:
        return self.shared.ffn if self.shared else 0


def _split_swiglu(layer: LayerWeights, module: str, hf_module: str, ffn: int) -> Iterator[Weight]:
    """Yield the two weights of a SwiGLU that tensor parallelism splits."""
    gate_and_up, down = _swiglu_rows(layer, hf_module, ffn)
    yield layer.weight(f"{module}.linear_fc1.weight", gate_and_up, layer.hidden, "each_source")
    yield layer.weight(f"{module}.linear_fc2.weight", down, ffn, "columns")


def _swiglu_rows(layer: LayerWeights, module: str, ffn: int) -> tuple[list[HfRows], list[HfRows]]:
    """Return the sources of Megatron's two projections: gate and up together, and down."""
    gate_and_up = [layer.rows(f"{module}.{part}_proj.weight", ffn) for part in ("gate", "up")]
    return gate_and_up, [layer.rows(f"{module}.down_proj.weight", layer.hidden)]
