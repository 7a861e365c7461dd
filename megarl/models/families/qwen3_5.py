"""Dense Qwen3.5, which is also the `model_type` of 3.6 and 3.8: gated delta-net, and gated attention in a few layers.

The released models also read images. Only their text model is trained.
"""

from collections.abc import Callable
from dataclasses import replace

from megarl.models.architecture import Architecture, Attention, FileLayout, Layer
from megarl.models.blocks.gated_delta_net import GatedDeltaNet
from megarl.models.blocks.mlp import DenseMlp, MixtureOfExperts
from megarl.models.hf_config import HfConfig

_FULL, _LINEAR = "full_attention", "linear_attention"


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a dense Qwen3.5 config.json describes."""
    return read_with_mlp(config, "Qwen3_5", lambda text: text.dense_mlp())


def read_with_mlp(
    config: HfConfig, hf_name: str, read_mlp: Callable[[HfConfig], DenseMlp | MixtureOfExperts]
) -> Architecture:
    """Read a released config, or that of the text model alone. `hf_name` begins the classes' names in transformers."""
    has_vision = not config.get("model_type").endswith("_text")
    text = config.text_config() if has_vision else config
    text.set_defaults(max_position_embeddings=32768, head_dim=256, partial_rotary_factor=0.25, attn_output_gate=True)
    text.require(attn_output_gate=True)
    full = replace(text.self_attention(qk_norm=True), output_gate=True)  # SGLang has no biases here.
    attentions: dict[str, Attention] = {_FULL: full, _LINEAR: _linear_attention(text)}
    mlp = read_mlp(text)
    layers = [Layer(attentions[kind], mlp) for kind in _layer_types(text)]
    hf_class = hf_name + ("ForConditionalGeneration" if has_vision else "ForCausalLM")
    model = text.architecture(hf_class, layers, text.rotary_embedding(full.head_dim, may_be_partial=True))
    files = FileLayout(("model.visual.", "mtp."), has_vision, stacks_experts=has_vision and bool(model.experts))
    interval, rotated = text.size("full_attention_interval"), model.rotary.dim / full.head_dim
    fields = {"full_attention_interval": interval, "partial_rotary_factor": rotated}
    return replace(
        model,
        zero_centered_norms=True,
        files=files,
        sglang_modules=("qwen3_5", "qwen3_5_text"),
        # No weight sync has the vision tower, so a server must not build it.
        sglang_fields={"text_config": fields, "language_model_only": True} if has_vision else fields,
    )


def _linear_attention(config: HfConfig) -> GatedDeltaNet:
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    block = GatedDeltaNet(*(config.size(f"linear_{name}") for name in names))
    if block.heads % block.key_heads:
        raise config.error(f"linear_num_key_heads ({block.key_heads}) must divide linear_num_value_heads.")
    return block


def _layer_types(config: HfConfig) -> list[str]:
    listed = config.get("layer_types") or []
    config.set_defaults(full_attention_interval=listed.index(_FULL) + 1 if _FULL in listed else 4)
    count, interval = config.size("num_hidden_layers"), config.size("full_attention_interval")
    regular = [_LINEAR if (index + 1) % interval else _FULL for index in range(count)]
    # transformers follows the list, and SGLang the interval.
    if config.get("layer_types") not in (None, regular) or not 1 < interval <= count:
        raise config.error(
            f"layer_types must be {_LINEAR} but for {_FULL} in the last of every full_attention_interval "
            f"({interval}) layers, and have both kinds among the {count} layers."
        )
    config.ignore("layer_types")
    return regular
