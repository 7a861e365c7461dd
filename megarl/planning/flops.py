"""The FLOPs of a model, and the memory and peak FLOP rate of known GPUs. Imports no torch."""

from dataclasses import dataclass
from functools import cache

from megarl.models.architecture import Architecture


@dataclass(frozen=True)
class Gpu:
    """A GPU model that `megarl plan` can plan for."""

    gib: float  # The memory that CUDA reports.
    capability: tuple[int, int]
    tflops: float  # Dense bfloat16, as NVIDIA publishes it for the SXM form.


GPUS = {
    "A100": Gpu(79.2, (8, 0), 312),
    "A100-40GB": Gpu(39.4, (8, 0), 312),
    "L40S": Gpu(44.4, (8, 9), 362),
    "H100": Gpu(79.1, (9, 0), 989),
    "H200": Gpu(139.8, (9, 0), 989),
    "B200": Gpu(178.3, (10, 0), 2250),
}


@dataclass(frozen=True)
class Flops:
    """The FLOPs of a forward pass through a whole model. Forward and backward together take three times as many."""

    token: int  # For each token, in the layers' projections.
    pair: int  # For each query and each key that it sees, in attention.
    scored: int  # For each position that goes through the output layer.

    @staticmethod
    @cache
    def of(model: Architecture) -> "Flops":
        return Flops(
            token=sum(block.flops_per_token(model.hidden) for layer in model.layers for block in layer.blocks),
            pair=sum(layer.attention.flops_per_pair for layer in model.layers),
            scored=2 * model.hidden * model.vocabulary,
        )

    def total(self, tokens: int, pairs: int, scored: int) -> int:
        """Return the forward FLOPs for these numbers of tokens, query-key pairs and scored positions."""
        return self.token * tokens + self.pair * pairs + self.scored * scored
