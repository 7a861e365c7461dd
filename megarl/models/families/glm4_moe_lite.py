"""GLM-4.7-Flash: DeepSeek-V3's layers, with other defaults."""

from megarl.models.architecture import Architecture
from megarl.models.families.deepseek_v3 import read_latent_attention, read_with_attention
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a GLM-4.7-Flash config.json describes."""
    config.set_defaults(max_position_embeddings=202752, rms_norm_eps=1e-5, q_lora_rank=768)
    count = config.size("num_hidden_layers")
    kinds = config.get("mlp_layer_types") or ["dense"] + ["sparse"] * (count - 1)
    config.set_defaults(first_k_dense_replace=kinds.count("dense"), routed_scaling_factor=1.8)
    dense = config.count("first_k_dense_replace")
    if kinds != ["dense"] * dense + ["sparse"] * (count - dense):  # transformers follows the list, and SGLang this.
        raise config.error(f"mlp_layer_types must be dense for the first_k_dense_replace ({dense}) first layers only.")
    return read_with_attention(config, "Glm4MoeLiteForCausalLM", *read_latent_attention(config))
