"""Dense Qwen3: Llama's layers, with an RMSNorm on each query head and key head."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a dense Qwen3 config.json describes."""
    config.set_defaults(max_position_embeddings=32768, num_key_value_heads=32, head_dim=128)
    attention = config.self_attention(qk_norm=True, reads_bias=True)
    layers = [Layer(attention, config.dense_mlp())] * config.size("num_hidden_layers")
    return config.architecture("Qwen3ForCausalLM", layers, config.rotary_embedding(attention.head_dim))
