"""Checks of the FP8 settings against the model and the GPU. Imports no torch."""

import os

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.block_fp8 import BLOCK, FP32_SCALES, is_in_module, projection_names, quantized_names
from megarl.models.weight_table import hf_shapes
from megarl.planning.hardware import Machine

_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # SGLang joins each into one matrix.
_SPLIT_BY_INPUT = ("o_proj", "down_proj")


def check_fp8_rollout(config: Config, machine: Machine, model: Architecture) -> None:
    if not (8, 9) <= machine.capability < (10, 0) or config.model.dtype == "float32":
        raise UserError(
            "fp8.rollout needs bfloat16 on a GPU of compute capability 8.9 or 9.0, such as an H100. "
            "On later ones SGLang repacks the scales, which a push cannot follow. Set fp8.rollout=false."
        )
    skip, tp, shapes = config.fp8.rollout_skip, config.rollout.tp, hf_shapes(model)
    projections, quantized = projection_names(model), quantized_names(model, skip)
    for module in skip or []:
        if not any(is_in_module(name, module) for name in projections):
            raise UserError(f"fp8.rollout_skip: no projection is in {module}. Write it as model.layers.0 or self_attn.")
    for name in sorted(projections):
        parent, kind, _ = name.rsplit(".", 2)
        partner = next((f"{parent}.{group[0]}.weight" for group in _FUSED if kind in group), name)
        if ".experts." in name:
            partner = name.partition(".experts.")[0] + ".experts.0.gate_proj.weight"
        if (name in quantized) != (partner in quantized):
            raise UserError(f"fp8.rollout_skip must hold both {name} and {partner}, which SGLang joins, or neither.")
        shards = min(tp, model.kv_heads) if kind in ("k_proj", "v_proj") else tp
        if name in quantized and (side := shapes[name][kind in _SPLIT_BY_INPUT] / shards) % BLOCK:
            raise UserError(
                f"fp8.rollout: at rollout.tp={tp}, a shard of {name} is {side:g} wide, which blocks of {BLOCK} do not "
                f"fill. Lower rollout.tp, or add {'self_attn' if 'self_attn' in name else 'mlp'} to fp8.rollout_skip."
            )


def choose_block_scales(config: Config, machine: Machine) -> None:
    """Call before Transformer Engine is imported. Only Blackwell needs its default scales, powers of two."""
    if config.fp8.recipe == "blockwise" and machine.capability < (10, 0):
        os.environ.setdefault(FP32_SCALES, "1")


def grid_mismatch(config: Config, model: Architecture) -> str | None:
    """Return why the trainer and the servers would round the same weights differently, with the fix."""
    fp8, tp = config.fp8, config.parallel.tp
    if not (fp8.recipe and fp8.rollout):
        return None
    if fp8.recipe != "blockwise":
        return f"fp8.recipe={fp8.recipe} scales weights otherwise than the servers' blocks do. Use blockwise."
    in_bf16 = {*range(fp8.first_layers_bf16), *range(model.layers - fp8.last_layers_bf16, model.layers)}
    trained = quantized_names(model, [f"model.layers.{layer}" for layer in in_bf16])
    if differing := sorted(trained ^ quantized_names(model, fp8.rollout_skip)):
        return (
            f"{differing[0]} is in FP8 on one side only. Make fp8.rollout_skip list exactly the layers of "
            "fp8.first_layers_bf16 and fp8.last_layers_bf16."
        )
    # Megatron interleaves queries, keys and values by head, and joins each rank's gate and up projections.
    if model.head_dim % BLOCK:
        return f"the trainer's blocks of {BLOCK} span several heads of {model.head_dim}. Set fp8.rollout=false."
    if (width := model.ffn // (1 if model.experts else tp)) % BLOCK:
        return f"blocks of {BLOCK} do not fill a rank's MLP shard of {width}. Lower parallel.tp."
    return None
