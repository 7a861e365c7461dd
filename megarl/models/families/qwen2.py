"""Qwen2 and Qwen2.5: Llama's layers, with biases on the query, key and value projections."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a Qwen2 config.json describes."""
    config.set_defaults(max_position_embeddings=32768, num_key_value_heads=32)
    config.ignore("attention_bias")  # The biases are always there.
    attention = config.self_attention(qkv_bias=True)
    layers = [Layer(attention, config.dense_mlp())] * config.size("num_hidden_layers")
    return config.architecture("Qwen2ForCausalLM", layers, config.rotary_embedding(attention.head_dim))
