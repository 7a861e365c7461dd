"""What a block of a decoder layer must state: its Megatron settings, its weight map and its cost."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.models.kernels import Kernels
from megarl.models.layout import Layout
from megarl.models.weight_map import LayerWeights, Weight

# Checkpoints use Transformer Engine's names for the norms that it fuses into the following matmul.
FUSED_NORM_KEYS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


@dataclass(frozen=True)
class Workload:
    """One micro-batch as one rank sees it. A block estimates its activation memory from this."""

    layout: Layout
    hidden: int
    value_bytes: int  # Of one activation value.
    tokens: int  # On this context-parallel rank.
    query_runs: int  # Runs of consecutive queries that attention computes.
    gathered_keys: int  # The keys of those runs. A shared prefix counts once for each run.
    longest_row: int
    uses_flash: bool  # FlashAttention, and not masked SDPA.
    expert_load: float  # The tokens that this rank's experts get, divided by an even share.
    zero_centered_norms: bool

    @property
    def local_tokens(self) -> int:
        """The tokens that this rank holds between blocks, where sequence parallelism splits them further."""
        return self.tokens // (self.layout.tp if self.layout.sequence_parallel else 1)

    @property
    def hidden_bytes(self) -> int:
        """The size of [tokens, hidden]."""
        return self.tokens * self.hidden * self.value_bytes

    @property
    def residual_bytes(self) -> int:
        """The size of [local_tokens, hidden]."""
        return self.local_tokens * self.hidden * self.value_bytes

    @property
    def norm_bytes(self) -> int:
        """What a block's norm saves besides its input: its output and, if it is zero-centered, that before scaling."""
        return self.residual_bytes * (1 + self.zero_centered_norms)


@dataclass(frozen=True)
class ActivationBytes:
    """The activation memory of one block for one micro-batch, on Megatron's local layers."""

    saved: float  # Kept from the forward pass for the backward pass.
    forward: float  # Temporary, at the peak of the forward pass.
    backward: float  # Temporary, at the peak of the backward pass.
    idle: float = 0  # Still allocated between passes.


class Block(ABC):
    """Half of a decoder layer, together with the norm before it. Subclasses are frozen dataclasses."""

    @property
    def is_partly_float32_on_servers(self) -> bool:
        """Whether SGLang keeps one of its trained weights in float32, whatever the model's dtype."""
        return False

    @abstractmethod
    def megatron_options(self, kernels: Kernels) -> dict[str, Any]:
        """Return the arguments of Megatron's `TransformerConfig` that build this block."""

    @abstractmethod
    def weights(self, layer: LayerWeights) -> Iterator[Weight]:
        """Yield each Megatron weight with the Hugging Face tensors that it is assembled from."""

    @abstractmethod
    def can_split(self, tp: int) -> bool:
        """Return whether the block works with `tp` tensor-parallel ranks."""

    @abstractmethod
    def shard_widths(self, tp: int) -> list[int]:
        """Return each dimension of one rank's projections besides the hidden size. FP8 needs them aligned."""

    @abstractmethod
    def flops_per_token(self, hidden: int) -> int:
        """Return the FLOPs of the block's projections for one token, in a forward pass."""

    @abstractmethod
    def activation_bytes(self, work: Workload) -> ActivationBytes:
        """Estimate the block's activation memory. `tools/rehearse.py` checks the estimate."""

    @abstractmethod
    def __str__(self) -> str:
        """Name the block's sizes, for a message about a layout that cannot split them."""
