"""Qwen3 with experts: Qwen3's attention, and a mixture of experts in every layer."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a Qwen3-MoE config.json describes."""
    config.set_defaults(max_position_embeddings=32768, num_key_value_heads=4, num_experts_per_tok=8)
    attention = config.self_attention(qk_norm=True, reads_bias=True)
    experts = config.experts(config.size("num_experts", "num_local_experts"))
    layers = [Layer(attention, experts)] * config.size("num_hidden_layers")
    return config.architecture("Qwen3MoeForCausalLM", layers, config.rotary_embedding(attention.head_dim))
