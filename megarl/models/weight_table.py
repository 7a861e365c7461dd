"""The table of a model's weights, which maps Megatron's to Hugging Face's and back. Imports no torch.

Loading, weight sync, the export, the converter and the memory planner all read this one table.
"""

import math
from functools import cache

from megarl.models.architecture import Architecture
from megarl.models.weight_map import HfRows, LayerWeights, Weight

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
HF_EMBEDDING, HF_HEAD = "model.embed_tokens.weight", "lm_head.weight"
_FINAL_NORM = "decoder.final_layernorm.weight"


@cache
def weight_table(model: Architecture) -> tuple[Weight, ...]:
    """Return every weight in the model's order. A tied output layer is the embedding, and is not listed again."""
    vocabulary, hidden = model.vocabulary, model.hidden
    table = [Weight(EMBEDDING, EMBEDDING, (HfRows(HF_EMBEDDING, 0, vocabulary),), hidden, "vocabulary")]
    for index, layer in enumerate(model.layers):
        # Megatron's checkpoints stack the layers only if they are all alike.
        names = LayerWeights(index, hidden, is_stacked=model.has_uniform_layers)
        table += (weight for block in layer.blocks for weight in block.weights(names))
    table.append(Weight(_FINAL_NORM, _FINAL_NORM, (HfRows("model.norm.weight", 0, hidden),), None, "none"))
    if model.value_head:
        table.append(Weight(HEAD, HEAD, (HfRows("score.weight", 0, 1),), hidden, "none"))
    elif not model.tied:
        table.append(Weight(HEAD, HEAD, (HfRows(HF_HEAD, 0, vocabulary),), hidden, "vocabulary"))
    return tuple(table)


def hf_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Return the shape of every Hugging Face tensor by name, with separate tensors for each expert."""
    return {name: shape for weight in weight_table(model) for name, shape in weight.hf_shapes.items()}


@cache
def count_parameters(model: Architecture) -> int:
    """Return the number of parameters. Tied weights count once, and frozen buffers not at all."""
    return sum(math.prod(weight.shape) for weight in weight_table(model) if not weight.is_frozen)
