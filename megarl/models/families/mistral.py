"""Mistral without a sliding window, such as Mistral 7B v0.2 and v0.3: the same layers as Llama."""

from megarl.models.architecture import Architecture, Layer
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a Mistral config.json describes. Refuse a window shorter than the context."""
    config.set_defaults(max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
    if config.get("sliding_window") is not None:
        window, context = config.size("sliding_window"), config.size("max_position_embeddings")
        if window < context:  # A window that covers the whole context hides no token.
            raise config.error(
                f"a sliding window is not supported, and sliding_window is {window} (4096 where it is left out). "
                f"Set max_position_embeddings to {window} there, which keeps every row within the window, "
                "or use a model whose sliding_window is null."
            )
    attention = config.self_attention()
    layers = [Layer(attention, config.dense_mlp())] * config.size("num_hidden_layers")
    return config.architecture("MistralForCausalLM", layers, config.rotary_embedding(attention.head_dim))
