"""The part of each weight that one GPU of an SGLang server holds. Imports no torch."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache

from megarl.config.schema import Config
from megarl.models.architecture import Architecture
from megarl.models.block_fp8 import quantized_names
from megarl.models.weight_table import weight_table
from megarl.planning.hardware import weight_dtype
from megarl.planning.memory import DTYPE_BYTES
from megarl.planning.server_layout import ServerLayout

# Tensor parallelism splits the input dimension of these.
_ROW_PARALLEL = (".o_proj.weight", ".out_proj.weight", ".down_proj.weight")


@dataclass(frozen=True)
class ServedTensor:
    """A Hugging Face tensor that stands for `count` like it, in other layers and other experts."""

    name: str
    shape: tuple[int, ...]
    is_quantized: bool
    is_split: bool  # Norms, routers and the projections into MLA's latents are whole on every GPU.
    kv_heads: int  # Of its layer's softmax attention. It is 0 outside the layers.
    count: int = 1

    @property
    def is_attention(self) -> bool:
        return ".self_attn." in self.name or ".linear_attn." in self.name

    @property
    def is_expert(self) -> bool:
        return ".experts." in self.name

    def shards(self, layout: ServerLayout) -> int:
        """Return the number of different pieces that a server cuts the tensor into."""
        if not self.is_split:
            return 1
        if ".k_proj." in self.name or ".v_proj." in self.name:
            return min(layout.attention_tp, self.kv_heads)
        return layout.expert_tp if self.is_expert else layout.tp if ".mlp." in self.name else layout.attention_tp

    def shard_width(self, layout: ServerLayout) -> float:
        """Return the size of a piece, along the dimension that is cut."""
        return self.shape[self.name.endswith(_ROW_PARALLEL)] / self.shards(layout)


@cache
def served_tensors(model: Architecture, fp8_skip: tuple[str, ...] | None) -> tuple[ServedTensor, ...]:
    """Return each kind of tensor once, sorted by name. `fp8_skip` is None for a server that is not in FP8."""
    quantized = frozenset() if fp8_skip is None else quantized_names(model, list(fp8_skip))
    kinds: dict[object, list[ServedTensor]] = {}
    for weight in weight_table(model):
        core = None if weight.layer is None else model.layers[weight.layer].attention.softmax_core
        is_split, kv_heads = weight.split != "none" or weight.expert is not None, core.kv_heads if core else 0
        for name, shape in weight.hf_shapes.items():
            kind = re.sub(r"\d+", "", name), shape, name in quantized, is_split, kv_heads
            kinds.setdefault(kind, []).append(ServedTensor(name, *kind[1:]))
    return tuple(sorted((replace(alike[0], count=len(alike)) for alike in kinds.values()), key=lambda t: t.name))


def server_weight_bytes(config: Config, model: Architecture, layout: ServerLayout) -> int:
    """Return the size of the weights on each of a server's GPUs."""
    value_bytes, total = DTYPE_BYTES[weight_dtype(config, True)], 0.0
    for tensor in served_tensors(model, tuple(config.fp8.rollout_skip or ()) if config.fp8.rollout else None):
        held = tensor.count / (layout.ep if tensor.is_expert else 1) / tensor.shards(layout)
        total += held * math.prod(tensor.shape) * (1 if tensor.is_quantized else value_bytes)
    return math.ceil(total)
