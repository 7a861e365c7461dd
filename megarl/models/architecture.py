"""The description of a model that a family builds from a config.json. Imports no torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from megarl.models.blocks.gated_delta_net import GatedDeltaNet
from megarl.models.blocks.interface import Block
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.blocks.mlp import DenseMlp, MixtureOfExperts
from megarl.models.blocks.self_attention import SelfAttention

type Attention = SelfAttention | LatentAttention | GatedDeltaNet


@dataclass(frozen=True)
class Layer:
    """One decoder layer."""

    attention: Attention
    mlp: DenseMlp | MixtureOfExperts

    @property
    def blocks(self) -> tuple[Block, Block]:
        return self.attention, self.mlp

    @property
    def experts(self) -> MixtureOfExperts | None:
        return self.mlp if isinstance(self.mlp, MixtureOfExperts) else None


@dataclass(frozen=True)
class RotaryEmbedding:
    """The settings of RoPE, under transformers' names. `models.rope` computes the rotation from them."""

    dim: int  # It rotates this many of a head's first channels.
    theta: float
    rope_type: str = "default"
    scaling: tuple[tuple[str, float], ...] = ()  # The further `rope_parameters` of a scaled type, such as `factor`.


@dataclass(frozen=True)
class FileLayout:
    """How a family's Hugging Face files differ from the weight table, which has the plain text model's names."""

    carried: tuple[str, ...] = ()  # Tensors whose names begin so are not trained, and are copied into every export.
    has_vision: bool = False  # The text model's tensors are under `model.language_model.`
    stacks_experts: bool = False  # An export has two tensors for all of a layer's experts, as the released files do.


@dataclass(frozen=True)
class Architecture:
    """A decoder-only transformer with RMSNorm. Its layers may differ from one another."""

    family: str  # The name of its file in `families/`.
    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...] = field(hash=False)  # Caches key on the architecture, and hashing every layer is slow.
    rotary: RotaryEmbedding
    context: int  # The most tokens in a row.
    norm_epsilon: float
    tied: bool  # The output layer uses the embedding's weight.
    value_head: bool = False  # A critic: the output layer gives one value in place of the logits.
    zero_centered_norms: bool = False  # The norms scale by 1 + weight.
    files: FileLayout = FileLayout()
    sglang_modules: tuple[str, ...] = ()  # SGLang's files for the model, where they do not have the family's name.
    # Fields that SGLang needs in config.json, and that transformers leaves out when it saves the model.
    sglang_fields: dict[str, Any] = field(default_factory=dict, hash=False)

    def as_critic(self) -> "Architecture":
        return replace(self, tied=False, value_head=True)

    @cached_property
    def distinct_layers(self) -> tuple[Layer, ...]:
        """Each kind of layer once, in order of first appearance."""
        return tuple(dict.fromkeys(self.layers))

    @cached_property
    def distinct_blocks(self) -> tuple[Block, ...]:
        """Each kind of block once, in order of first appearance."""
        return tuple(dict.fromkeys(block for layer in self.distinct_layers for block in layer.blocks))

    @property
    def has_uniform_layers(self) -> bool:
        return len(self.distinct_layers) == 1

    @property
    def experts(self) -> MixtureOfExperts | None:
        """The MLP of the layers with experts, or None for a dense model. Megatron builds all such layers alike."""
        return next((layer.experts for layer in self.distinct_layers if layer.experts), None)

    @cached_property
    def expert_layers(self) -> tuple[int, ...]:
        """The indices of the layers with experts."""
        return tuple(index for index, layer in enumerate(self.layers) if layer.experts)

    @property
    def linear_attention(self) -> GatedDeltaNet | None:
        """The attention of the layers that keep a state, which are all alike, or None if there are none."""
        return next((block for block in self.distinct_blocks if isinstance(block, GatedDeltaNet)), None)

    @property
    def softmax_cores(self) -> list[SelfAttention]:
        """Each shape of attention that runs on FlashAttention or SDPA."""
        return [*dict.fromkeys(core for layer in self.distinct_layers if (core := layer.attention.softmax_core))]
