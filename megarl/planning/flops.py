"""The arithmetic that a model needs, and the rate at which GPUs can do it. Imports no torch."""

from dataclasses import dataclass

from megarl.models.architecture import Architecture


@dataclass(frozen=True)
class Gpu:
    gib: float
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
    """Of a forward pass. Training takes three times as many."""

    token: int
    pair: int  # Of a query and a key that it sees.
    scored: int  # Of a position that reaches the head.

    @classmethod
    def of(cls, model: Architecture) -> "Flops":
        experts = model.experts
        mlp = 3 * model.ffn * (experts.per_token if experts else 1) + (experts.count if experts else 0)
        weights = model.hidden * (2 * (model.heads + model.kv_heads) * model.head_dim + mlp)
        pair = 4 * model.heads * model.head_dim
        return cls(2 * weights * model.layers, pair * model.layers, 2 * model.hidden * model.vocabulary)

    def total(self, tokens: int, pairs: int, scored: int) -> int:
        return self.token * tokens + self.pair * pairs + self.scored * scored
