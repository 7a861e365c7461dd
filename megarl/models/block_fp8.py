"""Which weights a server holds in FP8 blocks. One list decides for the sender and the server. Imports no torch."""

from typing import Any

from megarl.models.architecture import Architecture
from megarl.models.weight_table import hf_shapes

BLOCK = 128
FP32_SCALES = "NVTE_FP8_BLOCK_SCALING_FP32_SCALES"


def quantized_names(model: Architecture, skip: list[str] | None) -> frozenset[str]:
    """The projections. Embeddings, norms, routers and the head never are."""
    return frozenset(
        name for name in projection_names(model) if not any(is_in_module(name, module) for module in skip or [])
    )


def server_quantization(model: Architecture, skip: list[str] | None) -> dict[str, Any]:
    """The `quantization_config` that makes SGLang expect exactly those."""
    kept = projection_names(model) - quantized_names(model, skip)
    # SGLang has one module for all of a layer's experts.
    modules = {name.partition(".experts.")[0] + ".experts" if ".experts." in name else name[:-7] for name in kept}
    routers = [name.removesuffix(".weight") for name in hf_shapes(model) if name.endswith(".mlp.gate.weight")]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "ignored_layers": ["lm_head", *routers, *sorted(modules)],
    }


def projection_names(model: Architecture) -> frozenset[str]:
    return frozenset(name for name in hf_shapes(model) if name.endswith("_proj.weight"))


def is_in_module(name: str, module: str) -> bool:
    return f".{module}." in f".{name}"
