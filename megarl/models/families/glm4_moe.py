"""GLM-4.5 to 4.7: grouped-query attention with RoPE on half of each head, and DeepSeek-V3's experts."""

from megarl.models.architecture import Architecture
from megarl.models.families.deepseek_v3 import read_with_attention
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a GLM-4.5 config.json describes."""
    config.set_defaults(max_position_embeddings=131072, num_key_value_heads=8, rms_norm_eps=1e-5)
    config.set_defaults(partial_rotary_factor=0.5, first_k_dense_replace=1, routed_scaling_factor=1.0)
    attention = config.self_attention(bool(config.get("attention_bias")), bool(config.get("use_qk_norm")))
    config.ignore("attention_bias")  # The output projection never has one.
    rotary = config.rotary_embedding(attention.head_dim, may_be_partial=True)
    return read_with_attention(config, "Glm4MoeForCausalLM", attention, rotary)
