"""Llama 2 and 3, and models of the same `model_type` such as SmolLM2: grouped-query attention and a dense MLP."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a Llama config.json describes."""
    config.set_defaults(max_position_embeddings=2048)
    attention = config.self_attention(reads_bias=True)
    layers = [Layer(attention, config.dense_mlp())] * config.size("num_hidden_layers")
    return config.architecture("LlamaForCausalLM", layers, config.rotary_embedding(attention.head_dim))
