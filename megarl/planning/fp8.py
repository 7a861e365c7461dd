"""Checks of block-scaled FP8 on the servers against the model, the GPU and the trainer. Imports no torch."""

import os
from functools import cache

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.block_fp8 import BLOCK, FP32_SCALES, is_in_module, projection_names, quantized_names
from megarl.models.blocks.self_attention import SelfAttention
from megarl.planning.hardware import Machine
from megarl.planning.server_layout import server_layout
from megarl.planning.server_weights import served_tensors

# SGLang holds each of these as one matrix.
_FUSED_PROJECTIONS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("kv_a_proj_with_mqa", "q_a_proj"),
    ("in_proj_qkv", "in_proj_z"),
)


def check_fp8_rollout(config: Config, machine: Machine, model: Architecture) -> None:
    """Raise UserError unless the servers can hold the model in FP8 as `fp8.rollout` and `fp8.rollout_skip` ask."""
    if not (8, 9) <= machine.capability < (10, 0) or config.model.dtype == "float32":
        raise UserError(
            "fp8.rollout needs bfloat16 on a GPU of compute capability 8.9 or 9.0, such as an H100. "
            "On later ones SGLang repacks the scales, which weight sync does not support. Set fp8.rollout=false."
        )
    skip, layout = tuple(config.fp8.rollout_skip or ()), server_layout(config)
    _check_skip_list(model, skip)
    for tensor in served_tensors(model, skip):
        if tensor.is_quantized and tensor.is_split and (width := tensor.shard_width(layout)) % BLOCK:
            fix, module = "Lower rollout.tp", tensor.name.split(".")[3]
            if model.experts and module == "mlp" and "expert" not in tensor.name:  # One of a few dense layers.
                module = tensor.name.rsplit(".", 2)[0]
            elif model.experts:
                fix += " or raise rollout." + ("attention_dp" if tensor.is_attention else "ep")
            raise UserError(
                f"fp8.rollout: at {layout}, a shard of {tensor.name} is {width:g} wide, which is not a multiple "
                f"of {BLOCK}. {fix}, or add {module} to fp8.rollout_skip."
            )


def choose_block_scales(config: Config, machine: Machine) -> None:
    """Tell Transformer Engine to use float32 block scales where it can. Call before it is imported.

    Only Blackwell needs its default scales, which are powers of two.
    """
    if config.fp8.recipe == "blockwise" and machine.capability < (10, 0):
        os.environ.setdefault(FP32_SCALES, "1")


def grid_mismatch(config: Config, model: Architecture) -> str | None:
    """Return why the trainer and the servers would quantize the same weights differently, with the fix, or None."""
    fp8, layers = config.fp8, len(model.layers)
    if not (fp8.recipe and fp8.rollout):
        return None
    if fp8.recipe != "blockwise":
        return f"fp8.recipe={fp8.recipe} does not scale weights in blocks, as the servers do. Use blockwise."
    in_bf16 = {*range(fp8.first_layers_bf16), *range(layers - fp8.last_layers_bf16, layers)}
    trained = quantized_names(model, [f"model.layers.{layer}" for layer in in_bf16])
    if differing := sorted(trained ^ quantized_names(model, fp8.rollout_skip)):
        return (
            f"{differing[0]} is in FP8 on one side only. Make fp8.rollout_skip list exactly the layers of "
            "fp8.first_layers_bf16 and fp8.last_layers_bf16."
        )
    # Megatron interleaves queries, keys and values by head, and fuses each rank's gate and up projections.
    for layer in model.distinct_layers:
        if isinstance(layer.attention, SelfAttention) and (head_dim := layer.attention.head_dim) % BLOCK:
            return f"the trainer's blocks of {BLOCK} span several heads of {head_dim}. Set fp8.rollout=false."
        if any(width % BLOCK for width in layer.attention.shard_widths(config.parallel.tp)):
            return f"a rank's shard of {layer.attention} is not whole blocks of {BLOCK}. Lower parallel.tp."
        for width in layer.mlp.shard_widths(config.parallel.tp):
            if width % BLOCK:
                return f"a rank's MLP shard of {width} is not a multiple of {BLOCK}. Lower parallel.tp."
    return None


@cache
def _check_skip_list(model: Architecture, skip: tuple[str, ...]) -> None:
    """Raise UserError unless each entry of `fp8.rollout_skip` names projections, and whole modules of SGLang's."""
    projections, quantized = projection_names(model), quantized_names(model, list(skip))
    for module in skip:
        if not any(is_in_module(name, module) for name in projections):
            raise UserError(f"fp8.rollout_skip: no projection is in {module}. Write it as model.layers.0 or self_attn.")
    for name in sorted(projections):
        partner = _first_fused_with(name)
        if partner in projections and (name in quantized) != (partner in quantized):
            raise UserError(f"fp8.rollout_skip must hold both {name} and {partner}, which SGLang fuses, or neither.")


def _first_fused_with(name: str) -> str:
    """Return the first weight of the SGLang module that holds `name`. A module is quantized whole or not at all."""
    if ".experts." in name:
        return name.partition(".experts.")[0] + ".experts.0.gate_proj.weight"
    parent, kind, _ = name.rsplit(".", 2)
    return next((f"{parent}.{group[0]}.weight" for group in _FUSED_PROJECTIONS if kind in group), name)
