"""Which weights a server holds in block-scaled FP8. The trainer and the servers use this one list. Imports no torch."""

from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.weight_table import hf_shapes

BLOCK = 128  # Each BLOCK x BLOCK tile of a weight has one scale.
FP32_SCALES = "NVTE_FP8_BLOCK_SCALING_FP32_SCALES"  # Without it, Transformer Engine's scales are powers of two.
SCALE_SUFFIX = "_scale_inv"  # An FP8 weight's scales have its name with this ending.
# Linear attention's `in_proj_a` and `in_proj_b` are narrower than a block, so they are not among these.
_PROJECTIONS = tuple(f"{name}.weight" for name in ("_proj", "kv_a_proj_with_mqa", "in_proj_qkv", "in_proj_z"))


def quantized_names(model: Architecture, skip: list[str] | None) -> frozenset[str]:
    """Return the Hugging Face names of the weights in FP8: every projection outside the modules in `skip`.

    Embeddings, norms, routers and the output layer are never quantized.
    """
    names = projection_names(model)
    return frozenset(name for name in names if not any(is_in_module(name, module) for module in skip or []))


def server_quantization(model: Architecture, skip: list[str] | None) -> dict[str, Any]:
    """Return the `quantization_config` with which SGLang expects exactly `quantized_names` in FP8."""
    skipped = {_sglang_module(name) for name in projection_names(model) - quantized_names(model, skip)}
    always_skipped = [name.removesuffix(".weight") for name in hf_shapes(model) if name.endswith(".mlp.gate.weight")]
    # For GLM, SGLang knows its fused projection into the latents only by this name.
    skipped |= {name.replace("q_a_proj", "fused_qkv_a_proj_with_mqa") for name in skipped}
    if model.linear_attention:
        always_skipped += ["in_proj_a", "in_proj_b", "in_proj_ba"]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": ["lm_head", *always_skipped, *sorted(skipped)],
    }


def projection_names(model: Architecture) -> frozenset[str]:
    """Return the Hugging Face names of the attention and MLP projections' weights."""
    return frozenset(name for name in hf_shapes(model) if name.endswith(_PROJECTIONS))


def is_in_module(name: str, module: str) -> bool:
    """Return whether a weight is inside a module that is named in whole or in part, such as `self_attn`."""
    return f".{module}." in f".{name}"


def _sglang_module(name: str) -> str:
    """Return the SGLang module that holds a weight. One module holds all of a layer's experts."""
    mlp, experts, _ = name.partition(".experts.")
    return f"{mlp}.experts" if experts else name.removesuffix(".weight")
