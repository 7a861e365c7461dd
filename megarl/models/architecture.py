"""The description of a model that a family builds from a config.json. Imports no torch."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from megarl.models.blocks.interface import Block
from megarl.models.blocks.mlp import DenseMlp, MixtureOfExperts
from megarl.models.blocks.self_attention import SelfAttention


@dataclass(frozen=True)
class Layer:
    """One decoder layer."""

    attention: SelfAttention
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

    dim: int
    theta: float
    rope_type: str = "default"
    scaling: tuple[tuple[str, float], ...] = ()  # The further `rope_parameters` of a scaled type, such as `factor`.


@dataclass(frozen=True)
class Architecture:
    """A decoder-only transformer with RMSNorm. Its layers may differ from one another."""

    family: str  # The `model_type` in config.json.
    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...] = field(hash=False)  # Caches key on the architecture, and hashing every layer is slow.
    rotary: RotaryEmbedding
    context: int  # The most tokens in a row.
    norm_epsilon: float
    tied: bool  # The output layer uses the embedding's weight.
    value_head: bool = False  # A critic: the output layer gives one value in place of the logits.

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
