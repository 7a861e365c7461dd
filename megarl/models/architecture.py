"""A model's shape, read from its Hugging Face config.json. Imports no torch."""

from dataclasses import dataclass, replace
from typing import Any

from megarl.core.errors import UserError, nearest

# What transformers assumes for the fields that a family's config.json may leave out.
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": {"max_position_embeddings": 32768, "num_key_value_heads": 4, "num_experts_per_tok": 8},
}

# Fields that change the arithmetic, each with the only value that is supported.
_FIXED_FIELDS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "use_sliding_window": False,
    "use_mrope": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "quantization_config": None,
    "is_causal": True,
}


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    normalize: bool


@dataclass(frozen=True)
class Architecture:
    family: str
    vocabulary: int
    hidden: int
    ffn: int  # Of each expert, where there are experts.
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    tied: bool
    rope_base: float
    rope_scaling: Llama3Scaling | None
    experts: Experts | None
    value_head: bool = False  # A critic: one output in place of the vocabulary's.

    def as_critic(self) -> "Architecture":
        return replace(self, tied=False, value_head=True)

    @property
    def qkv_bias(self) -> bool:
        return self.family == "qwen2"

    @property
    def qk_norm(self) -> bool:
        return self.family.startswith("qwen3")


def read_architecture(config: dict[str, Any], place: str) -> Architecture:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILY_DEFAULTS:
        raise UserError(
            f"{place}: model_type {family!r} is not supported. The supported ones are "
            f"{', '.join(_FAMILY_DEFAULTS)}; the nearest is {nearest(family, _FAMILY_DEFAULTS)}."
        )
    fields = {**_FAMILY_DEFAULTS[family], **config}
    rope = {"rope_theta": 10000.0, **fields, **(fields.get("rope_scaling") or fields.get("rope_parameters") or {})}
    _refuse_unsupported(rope, place)

    def count(*names: str) -> int:
        value = next((fields[name] for name in names if fields.get(name) is not None), None)
        if not isinstance(value, int) or value < 1:
            raise UserError(f"{place}: {names[0]} must be a positive whole number, not {value!r}.")
        return value

    experts = None
    if family == "qwen3_moe":
        experts = Experts(
            count("num_experts", "num_local_experts"), count("num_experts_per_tok"), bool(fields.get("norm_topk_prob"))
        )
        if experts.per_token == 1 and experts.normalize:
            raise UserError(f"{place}: norm_topk_prob with one expert a token is not supported.")
    hidden, heads = count("hidden_size"), count("num_attention_heads")
    kv_heads = count("num_key_value_heads", "num_attention_heads")
    if heads % kv_heads:
        raise UserError(f"{place}: num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}).")
    return Architecture(
        family=family,
        vocabulary=count("vocab_size"),
        hidden=hidden,
        ffn=count("moe_intermediate_size" if experts else "intermediate_size"),
        layers=count("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=fields.get("head_dim") or hidden // heads,
        context=count("max_position_embeddings"),
        norm_epsilon=float(fields.get("rms_norm_eps", 1e-6)),
        tied=bool(fields.get("tie_word_embeddings")),
        rope_base=float(rope["rope_theta"]),
        rope_scaling=_rope_scaling(rope, place),
        experts=experts,
    )


def _refuse_unsupported(fields: dict[str, Any], place: str) -> None:
    for name, supported in _FIXED_FIELDS.items():
        # Qwen2 always has these biases, and its code never reads the field.
        is_ignored = name == "attention_bias" and fields["model_type"] == "qwen2"
        if fields.get(name) not in (None, supported) and not is_ignored:
            raise UserError(f"{place}: {name}={fields[name]!r} is not supported; only {supported!r} is.")
    if set(fields.get("layer_types") or []) - {"full_attention"}:
        raise UserError(f"{place}: layer_types other than full_attention are not supported.")
    for name in fields.get("architectures") or []:
        expected = f"{fields['model_type'].title().replace('_', '')}ForCausalLM"
        if name != expected:
            raise UserError(f"{place}: the architecture {name} is not supported; the nearest is {expected}.")


def _rope_scaling(rope: dict[str, Any], place: str) -> Llama3Scaling | None:
    """transformers 4 spells this `rope_scaling` and `rope_theta`; transformers 5 has both in `rope_parameters`."""
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind != "llama3":
        raise UserError(f"{place}: rope_type {kind!r} is not supported; only default and llama3 are.")
    try:
        original = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
        return Llama3Scaling(rope["factor"], rope["low_freq_factor"], rope["high_freq_factor"], original)
    except KeyError as error:
        raise UserError(f"{place}: llama3 RoPE scaling needs {error.args[0]}.") from error
