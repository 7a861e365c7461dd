"""The two-way table between Megatron's weights and Hugging Face's. Imports no torch.

Loading, the weight push, the export and the converter all read this one table. A Megatron weight is
runs of rows from Hugging Face tensors, laid end to end; a tensor-parallel shard is ranges of that.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from megarl.models.architecture import Architecture

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
HF_EMBEDDING, HF_HEAD = "model.embed_tokens.weight", "lm_head.weight"

Split = Literal["none", "rows", "columns", "each_run", "vocabulary"]

# Checkpoints use Transformer Engine's names for the norms that it fuses into the next product.
FUSED_NORM_KEYS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


@dataclass(frozen=True)
class Run:
    hf_name: str
    start: int
    rows: int


@dataclass(frozen=True)
class Weight:
    name: str  # Within its layer, if it has one.
    key: str  # In a checkpoint, where layers and then experts are stacked on leading axes.
    runs: tuple[Run, ...]
    columns: int | None
    split: Split
    layer: int | None = None
    expert: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape(sum(run.rows for run in self.runs))

    @property
    def hf_shapes(self) -> dict[str, tuple[int, ...]]:
        return {run.hf_name: self._shape(run.start + run.rows) for run in self.runs}

    @property
    def stack_index(self) -> tuple[int, ...]:
        return tuple(index for index in (self.layer, self.expert) if index is not None)

    @property
    def dim(self) -> int:
        return 1 if self.split == "columns" else 0

    def shard(self, rank: int, size: int) -> list[range]:
        """The ranges along `dim` that a tensor-parallel rank holds. Vocabulary padding is in none."""
        length = self.shape[self.dim]
        if self.split == "none":
            return [range(length)]
        if self.split == "each_run":
            rows = self.runs[0].rows
            return [range(at + rank * rows // size, at + (rank + 1) * rows // size) for at in range(0, length, rows)]
        width = math.ceil(length / size)
        return [range(min(rank * width, length), min((rank + 1) * width, length))]

    def runs_in(self, rows: range) -> Iterator[Run]:
        """The Hugging Face rows that make up these rows of the weight."""
        at = 0
        for run in self.runs:
            start, stop = max(rows.start, at), min(rows.stop, at + run.rows)
            if start < stop:
                yield Run(run.hf_name, run.start + start - at, stop - start)
            at += run.rows

    def _shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.columns is None else (rows, self.columns)


@cache
def weight_table(model: Architecture) -> tuple[Weight, ...]:
    """Every weight in the model's order. A tied head is the embedding, and is not listed."""
    vocabulary, final_norm = model.vocabulary, "decoder.final_layernorm.weight"
    table = [Weight(EMBEDDING, EMBEDDING, (Run(HF_EMBEDDING, 0, vocabulary),), model.hidden, "vocabulary")]
    for layer in range(model.layers):
        table += _layer_weights(model, layer)
    table.append(Weight(final_norm, final_norm, (Run("model.norm.weight", 0, model.hidden),), None, "none"))
    if model.value_head:
        table.append(Weight(HEAD, HEAD, (Run("score.weight", 0, 1),), model.hidden, "none"))
    elif not model.tied:
        table.append(Weight(HEAD, HEAD, (Run(HF_HEAD, 0, vocabulary),), model.hidden, "vocabulary"))
    return tuple(table)


@cache
def count_parameters(model: Architecture) -> int:
    """Tied weights count once."""
    return sum(math.prod(weight.shape) for weight in weight_table(model))


def hf_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: shape for weight in weight_table(model) for name, shape in weight.hf_shapes.items()}


def _layer_weights(model: Architecture, layer: int) -> Iterator[Weight]:
    hidden, head_dim, prefix = model.hidden, model.head_dim, f"model.layers.{layer}."

    def whole(rows: int, *hf_names: str) -> tuple[Run, ...]:
        return tuple(Run(f"{prefix}{name}.weight", 0, rows) for name in hf_names)

    def by_kv_head(kind: str) -> tuple[Run, ...]:
        rows = {"q": model.heads // model.kv_heads * head_dim, "k": head_dim, "v": head_dim}
        return tuple(
            Run(f"{prefix}self_attn.{part}_proj.{kind}", head * rows[part], rows[part])
            for head in range(model.kv_heads)
            for part in "qkv"
        )

    def weight(name: str, runs: tuple[Run, ...], columns: int | None = None, split: Split = "none") -> Weight:
        is_unfused = model.experts and name == "pre_mlp_layernorm.weight"
        key = name if is_unfused else FUSED_NORM_KEYS.get(name, name)
        return Weight(name, f"decoder.layers.{key}", runs, columns, split, layer)

    yield weight("input_layernorm.weight", whole(hidden, "input_layernorm"))
    yield weight("self_attention.linear_qkv.weight", by_kv_head("weight"), hidden, "rows")
    if model.qkv_bias:
        yield weight("self_attention.linear_qkv.bias", by_kv_head("bias"), None, "rows")
    if model.qk_norm:
        yield weight("self_attention.q_layernorm.weight", whole(head_dim, "self_attn.q_norm"))
        yield weight("self_attention.k_layernorm.weight", whole(head_dim, "self_attn.k_norm"))
    output = whole(hidden, "self_attn.o_proj")
    yield weight("self_attention.linear_proj.weight", output, model.heads * head_dim, "columns")
    yield weight("pre_mlp_layernorm.weight", whole(hidden, "post_attention_layernorm"))
    if model.experts is None:
        yield weight("mlp.linear_fc1.weight", whole(model.ffn, "mlp.gate_proj", "mlp.up_proj"), hidden, "each_run")
        yield weight("mlp.linear_fc2.weight", whole(hidden, "mlp.down_proj"), model.ffn, "columns")
        return
    yield weight("mlp.router.weight", whole(model.experts.count, "mlp.gate"), hidden)
    for expert in range(model.experts.count):
        hf = f"mlp.experts.{expert}"
        for name, runs, columns in (
            ("linear_fc1.weight", whole(model.ffn, f"{hf}.gate_proj", f"{hf}.up_proj"), hidden),
            ("linear_fc2.weight", whole(hidden, f"{hf}.down_proj"), model.ffn),
        ):
            # Experts are spread over ranks whole; tensor parallelism does not split them.
            yield Weight(name, f"decoder.layers.mlp.experts.experts.{name}", runs, columns, "none", layer, expert)
