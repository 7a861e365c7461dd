"""Cuts a model's weights into buckets, and says how each is laid out for the servers. Imports no torch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from megarl.config.schema import Config
from megarl.core.records import TensorSpec
from megarl.models.architecture import Architecture
from megarl.models.block_fp8 import BLOCK, SCALE_SUFFIX, quantized_names
from megarl.models.stage_weights import cut_by_size
from megarl.models.weight_map import Weight

_FP8 = "float8_e4m3fn"
_ITEM_BYTES = {"float32": 4, "bfloat16": 2, _FP8: 1}


@dataclass(frozen=True, eq=False)
class Bucket:
    """Several weights that are sent as one flat buffer of bytes."""

    weights: Sequence[Weight]
    specs: list[TensorSpec]  # Their Hugging Face tensors and FP8 scales, which lie end to end in this order.
    nbytes: int


EMPTY = Bucket((), [], 0)


@dataclass(frozen=True)
class BucketFormat:
    """The size of the buckets, and the dtypes that the servers hold the weights in."""

    limit: float  # In bytes.
    dtype: str
    quantized: frozenset[str]  # The Hugging Face names of the tensors that become FP8.

    @classmethod
    def of(cls, config: Config, model: Architecture, dtype: str) -> Self:
        """Return the format that `rollout.bucket_mb` and `fp8` ask for."""
        quantized = quantized_names(model, config.fp8.rollout_skip) if config.fp8.rollout else frozenset()
        return cls(config.rollout.bucket_mb * 2**20, dtype, quantized)

    @property
    def gathered_limit(self) -> float:
        """The size of a full bucket's weights in the trainer, before any is quantized."""
        return self.limit * (_ITEM_BYTES[self.dtype] if self.quantized else 1)

    def cut(self, weights: Iterable[Weight]) -> list[Bucket]:
        """Return the weights in order, in buckets of at most `limit` bytes or of one larger weight."""
        buckets = []
        for run in cut_by_size(weights, lambda weight: sum(map(spec_bytes, self.specs(weight))), self.limit):
            # The widest dtypes go first, so that every tensor starts at a multiple of its own element size.
            specs = sorted((spec for w in run for spec in self.specs(w)), key=lambda spec: -_ITEM_BYTES[spec.dtype])
            buckets.append(Bucket(run, specs, sum(map(spec_bytes, specs))))
        return buckets

    def specs(self, weight: Weight) -> Iterator[TensorSpec]:
        """Yield the tensors that a weight is sent as."""
        for name, shape in weight.hf_shapes.items():
            if name in self.quantized:
                yield TensorSpec(name, shape, _FP8)
                yield TensorSpec(name + SCALE_SUFFIX, tuple(math.ceil(side / BLOCK) for side in shape), "float32")
            else:
                yield TensorSpec(name, shape, "float32" if weight.is_frozen else self.dtype)


def spec_bytes(spec: TensorSpec) -> int:
    """Return the size of one tensor in a bucket."""
    return math.prod(spec.shape) * _ITEM_BYTES[spec.dtype]
