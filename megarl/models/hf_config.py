"""Checked access to a Hugging Face config.json, for the readers in `families/`. Imports no torch."""

from collections.abc import Sequence
from typing import Any

from megarl.core.errors import UserError
from megarl.models.architecture import Architecture, Layer, RotaryEmbedding
from megarl.models.block_fp8 import BLOCK
from megarl.models.blocks.mlp import DenseMlp, MixtureOfExperts, SharedExpert, SigmoidRouting
from megarl.models.blocks.self_attention import SelfAttention

# Fields that change what a model computes, each with the only value that the blocks implement.
_FIXED_FIELDS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "use_sliding_window": False,
    "use_mrope": False,
    "rope_interleaved": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "is_causal": True,
}

# The supported kinds of RoPE scaling: the parameters that each needs, and those that it may have.
_ROPE_SCALINGS = {
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor"), ()),
    "yarn": (("factor",), ("beta_fast", "beta_slow", "truncate")),
}
# transformers and SGLang do not apply these alike, so the trainer and the servers could compute different models.
_AMBIGUOUS_YARN_PARAMETERS = ("attention_factor", "attn_factor", "extrapolation_factor")
_MSCALES = ("mscale", "mscale_all_dim")  # They do apply these alike in latent attention, if both are given.
# These change the rotation with the length of the row, so a token's log-prob would depend on the tokens after it.
_LENGTH_DEPENDENT_SCALINGS = ("dynamic", "longrope")


class HfConfig:
    """The fields of a config.json. Its methods read those that most families spell alike."""

    def __init__(self, fields: dict[str, Any], place: str) -> None:
        """`place` names the file in error messages."""
        self._fields, self._place = dict(fields), place

    def set_defaults(self, **defaults: Any) -> None:
        """Set what transformers assumes for this family where the file leaves a field out."""
        self._fields = defaults | self._fields

    def ignore(self, name: str) -> None:
        """Drop a field that this family's code in transformers never reads, so that its value is not refused."""
        self._fields.pop(name, None)

    def require(self, **supported: Any) -> None:
        """Refuse any of these fields that is set to another value."""
        fields = self._with_rope_fields()
        for name, value in supported.items():
            if fields.get(name) not in (None, value):
                raise self.error(f"{name}={fields[name]!r} is not supported; only {value!r} is.")

    def text_config(self) -> "HfConfig":
        """Return the fields of the text model in a model that also reads images."""
        if not isinstance(text := self.get("text_config"), dict):
            raise self.error("text_config is missing.")
        outer = {name: self.get(name) for name in ("model_type", "architectures", "quantization_config")}
        # transformers ties the whole model by the outer field, and the text model alone by the inner one.
        tied = {bool(each["tie_word_embeddings"]) for each in (self._fields, text) if "tie_word_embeddings" in each}
        if len(tied) > 1:
            raise self.error("tie_word_embeddings differs from text_config.tie_word_embeddings. Make them agree.")
        return HfConfig(text | outer | {"tie_word_embeddings": any(tied)}, self._place)

    def get(self, name: str) -> Any:
        return self._fields.get(name)

    def size(self, *names: str) -> int:
        """Return the first of these fields that is set, which must be a positive integer."""
        value = next((self.get(name) for name in names if self.get(name) is not None), None)
        if not isinstance(value, int) or value < 1:
            raise self.error(f"{names[0]} must be a positive integer, not {value!r}.")
        return value

    def count(self, name: str) -> int:
        """Return a field that must be a positive integer or 0."""
        return self.size(name) if self.get(name) else 0

    def error(self, message: str) -> UserError:
        """Return an error that names the file."""
        return UserError(f"{self._place}: {message}")

    def self_attention(self, qkv_bias: bool = False, qk_norm: bool = False, reads_bias: bool = False) -> SelfAttention:
        """Read grouped-query attention from `num_attention_heads`, `num_key_value_heads` and `head_dim`.

        With `reads_bias`, the field `attention_bias` gives all four projections a bias.
        """
        all_biased = reads_bias and bool(self._fields.pop("attention_bias", False))
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", "num_attention_heads")
        if heads % kv_heads:
            raise self.error(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}).")
        head_dim = self.get("head_dim") or self.size("hidden_size") // heads
        return SelfAttention(heads, kv_heads, head_dim, qkv_bias or all_biased, qk_norm, output_bias=all_biased)

    def dense_mlp(self) -> DenseMlp:
        """Read a SwiGLU MLP from `intermediate_size`."""
        return DenseMlp(self.size("intermediate_size"))

    def experts(
        self, count: int, sigmoid: SigmoidRouting | None = None, shared: SharedExpert | None = None
    ) -> MixtureOfExperts:
        """Read `count` experts from `num_experts_per_tok`, `moe_intermediate_size` and `norm_topk_prob`."""
        per_token, normalize = self.size("num_experts_per_tok"), bool(self.get("norm_topk_prob"))
        if per_token == 1 and normalize:
            raise self.error("norm_topk_prob with num_experts_per_tok=1 is not supported.")
        return MixtureOfExperts(count, per_token, self.size("moe_intermediate_size"), normalize, sigmoid, shared)

    def rotary_embedding(self, dim: int, may_be_partial: bool = False, allows_mscale: bool = False) -> RotaryEmbedding:
        """Read RoPE over `dim` channels of each head, with its scaling if it has one.

        With `may_be_partial`, it rotates only the first `partial_rotary_factor` of them.
        """
        fields = self._with_rope_fields()
        if may_be_partial:
            share = fields.get("partial_rotary_factor")
            if not isinstance(share, int | float) or (dim := int(dim * share)) % 2 or not (dim > 0 and share <= 1):
                raise self.error(f"partial_rotary_factor={share!r} must leave an even number of a head's channels.")
        else:
            self.require(partial_rotary_factor=1)
        theta = float(fields.get("rope_theta", 10000.0))
        rope_type = fields.get("rope_type") or fields.get("type") or "default"
        if rope_type == "default":
            return RotaryEmbedding(dim, theta)
        if rope_type not in _ROPE_SCALINGS:
            why = ", since it changes with a row's length" if rope_type in _LENGTH_DEPENDENT_SCALINGS else ""
            raise self.error(
                f"rope_type {rope_type!r} is not supported{why}; only default, linear, llama3 and yarn are."
            )
        required, optional = _ROPE_SCALINGS[rope_type]
        if allows_mscale and all(map(fields.get, _MSCALES)):
            required += _MSCALES
        for name in required:
            if not isinstance(fields.get(name), int | float) or fields[name] <= 0:
                raise self.error(f"{rope_type} RoPE scaling needs {name}, which must be a positive number.")
        scaling = {name: fields[name] for name in (*required, *optional) if fields.get(name) is not None}
        original = fields.get("original_max_position_embeddings") or self.size("max_position_embeddings")
        if rope_type == "yarn":
            self._check_yarn(fields, original, refused=set(_AMBIGUOUS_YARN_PARAMETERS + _MSCALES) - set(required))
        scaling["original_max_position_embeddings"] = original
        return RotaryEmbedding(dim, theta, rope_type, tuple(scaling.items()))

    def architecture(self, hf_class: str, layers: Sequence[Layer], rotary: RotaryEmbedding) -> Architecture:
        """Return the whole model, or refuse a field that would make transformers compute anything else.

        `hf_class` is the family's causal language model in transformers, such as `LlamaForCausalLM`.
        """
        self._refuse_unsupported(hf_class)
        return Architecture(
            family=self._fields["model_type"],
            vocabulary=self.size("vocab_size"),
            hidden=self.size("hidden_size"),
            layers=tuple(layers),
            rotary=rotary,
            context=self.size("max_position_embeddings"),
            norm_epsilon=float(self._fields.get("rms_norm_eps", 1e-6)),
            tied=bool(self.get("tie_word_embeddings")),
        )

    def _with_rope_fields(self) -> dict[str, Any]:
        """Return the fields with RoPE's lifted out of `rope_scaling` (transformers 4) or `rope_parameters` (5)."""
        return {**self._fields, **(self.get("rope_scaling") or self.get("rope_parameters") or {})}

    def _check_yarn(self, fields: dict[str, Any], original_context: int, refused: set[str]) -> None:
        for name in sorted(refused):
            if fields.get(name) is not None:
                raise self.error(f"YaRN's {name} is not supported, since the trainer and SGLang could disagree on it.")
        # SGLang's table of rotations ends here.
        if (context := self.size("max_position_embeddings")) > (limit := int(fields["factor"] * original_context)):
            raise self.error(
                f"max_position_embeddings ({context}) must be at most YaRN's factor times its "
                f"original_max_position_embeddings ({limit}). Lower it there."
            )

    def _refuse_unsupported(self, hf_class: str) -> None:
        fields = self._fields
        self.require(**_FIXED_FIELDS)
        if (quantization := fields.get("quantization_config")) and not _is_block_fp8(quantization):
            raise self.error(
                f"quantization_config={quantization!r} is not supported; only FP8 in blocks of {BLOCK} x {BLOCK} is. "
                "Use the model before it was quantized."
            )
        if set(fields.get("layer_types") or []) - {"full_attention"}:
            raise self.error("layer_types other than full_attention are not supported.")
        for name in fields.get("architectures") or []:
            if name != hf_class:
                raise self.error(f"the architecture {name} is not supported; the nearest is {hf_class}.")


def _is_block_fp8(quantization: Any) -> bool:
    is_fp8 = isinstance(quantization, dict) and quantization.get("quant_method") == "fp8"
    return is_fp8 and quantization.get("weight_block_size") == [BLOCK, BLOCK]
