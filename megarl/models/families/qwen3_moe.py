"""Qwen3 with experts: Qwen3's attention, and a mixture of experts in every layer."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.blocks.mlp import MixtureOfExperts
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a Qwen3-MoE config.json describes."""
    config.set_defaults(max_position_embeddings=32768, num_key_value_heads=4, num_experts_per_tok=8)
    attention = config.self_attention(qk_norm=True)
    experts = MixtureOfExperts(
        count=config.size("num_experts", "num_local_experts"),
        per_token=config.size("num_experts_per_tok"),
        ffn=config.size("moe_intermediate_size"),
        normalize=bool(config.get("norm_topk_prob")),
    )
    if experts.per_token == 1 and experts.normalize:
        raise config.error("norm_topk_prob with num_experts_per_tok=1 is not supported.")
    layers = [Layer(attention, experts)] * config.size("num_hidden_layers")
    return config.architecture("Qwen3MoeForCausalLM", layers, config.rotary_embedding(attention.head_dim))
