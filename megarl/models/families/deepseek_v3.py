"""DeepSeek-V3, and Kimi-K2, which has its layers: latent attention, and experts after a few dense MLPs."""

import math
from dataclasses import replace

from megarl.models.architecture import Architecture, Attention, FileLayout, Layer, RotaryEmbedding
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.blocks.mlp import MixtureOfExperts, SharedExpert, SigmoidRouting
from megarl.models.hf_config import HfConfig

# transformers always routes like this, and SGLang follows these fields.
_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a DeepSeek-V3 config.json describes."""
    config.set_defaults(max_position_embeddings=4096, q_lora_rank=1536, first_k_dense_replace=3)
    config.set_defaults(routed_scaling_factor=2.5, n_group=8, topk_group=4)
    model = read_with_attention(config, "DeepseekV3ForCausalLM", *read_latent_attention(config))
    return replace(model, sglang_modules=("deepseek_v2",))


def read_latent_attention(config: HfConfig) -> tuple[LatentAttention, RotaryEmbedding]:
    """Read multi-head latent attention, and its RoPE."""
    config.set_defaults(rope_interleave=True)
    heads, plain, rotated = map(config.size, ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim"))
    config.require(num_key_value_heads=heads)
    rotary = config.rotary_embedding(rotated, allows_mscale=True)
    if rotary.rope_type not in ("default", "yarn"):  # SGLang takes any scaling of these families for YaRN.
        raise config.error(f"rope_type {rotary.rope_type!r} is not supported with latent attention; only yarn is.")
    scaling = dict(rotary.scaling)
    sharpening = 1 + 0.1 * scaling.get("mscale_all_dim", 0) * math.log(max(scaling.get("factor", 1), 1))
    attention = LatentAttention(
        heads=heads,
        query_rank=config.get("q_lora_rank") and config.size("q_lora_rank"),
        kv_rank=config.size("kv_lora_rank"),
        plain_dim=plain,
        rotary_dim=rotated,
        value_dim=config.size("v_head_dim"),
        is_interleaved=bool(config.get("rope_interleave")),
        softmax_scale=(plain + rotated) ** -0.5 * sharpening**2,
    )
    return attention, rotary


def read_with_attention(config: HfConfig, hf_class: str, attention: Attention, rotary: RotaryEmbedding) -> Architecture:
    """Return a model with DeepSeek-V3's MLPs, and this attention in every layer."""
    config.set_defaults(n_group=1, topk_group=1, n_shared_experts=1, norm_topk_prob=True, num_nextn_predict_layers=1)
    config.require(norm_topk_prob=True, **_ROUTING)
    count, dense, experts = config.size("num_hidden_layers"), config.count("first_k_dense_replace"), _experts(config)
    layers = [Layer(attention, config.dense_mlp() if index < dense else experts) for index in range(count)]
    # The files number their layers for multi-token prediction (MTP) after the model's own.
    mtp = tuple(f"model.layers.{count + index}." for index in range(config.count("num_nextn_predict_layers")))
    fields = _ROUTING | {"first_k_dense_replace": dense}
    return replace(config.architecture(hf_class, layers, rotary), files=FileLayout(carried=mtp), sglang_fields=fields)


def _experts(config: HfConfig) -> MixtureOfExperts:
    scale = config.get("routed_scaling_factor")
    if not isinstance(scale, int | float) or scale <= 0:
        raise config.error(f"routed_scaling_factor must be a positive number, not {scale!r}.")
    routing = SigmoidRouting(config.size("n_group"), config.size("topk_group"), scale)
    shared = SharedExpert(config.size("moe_intermediate_size") * config.size("n_shared_experts"), "shared_experts")
    experts = config.experts(config.size("n_routed_experts", "num_local_experts"), routing, shared)
    group_size, rest = divmod(experts.count, routing.groups)
    if rest or group_size < 2 or not experts.per_token <= routing.groups_per_token * group_size <= experts.count:
        raise config.error(
            f"n_group ({routing.groups}) must cut the {experts.count} experts into equal groups of two or more, and "
            f"topk_group ({routing.groups_per_token}) of them must hold num_experts_per_tok ({experts.per_token})."
        )
    return experts
