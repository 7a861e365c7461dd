"""Megatron's layer spec, on Transformer Engine's layers or its own local ones, with prefix-tree attention."""

from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megarl.models.architecture import Architecture, Attention
from megarl.models.attention.delta_rule import fla_delta_rule, torch_delta_rule
from megarl.models.attention.gated_delta_net import TreeGatedDeltaNet
from megarl.models.attention.latent import TreeLatentAttention
from megarl.models.attention.softmax import TreeAttention
from megarl.models.blocks.gated_delta_net import GatedDeltaNet
from megarl.models.blocks.latent_attention import LatentAttention
from megarl.models.blocks.self_attention import SelfAttention
from megarl.models.kernels import Kernels
from megarl.models.norm import RMSNorm, ZeroCenteredRMSNorm
from megarl.models.router import Router


def decoder_spec(model: Architecture, config: Any, kernels: Kernels, virtual_stage: int | None) -> Any:
    """Return Megatron's spec for the layers that this rank holds in one virtual pipeline stage."""
    spec = get_gpt_decoder_block_spec(config, kernels.te, normalization="RMSNorm", vp_stage=virtual_stage)
    norm = ZeroCenteredRMSNorm if model.zero_centered_norms else RMSNorm
    first = get_transformer_layer_offset(config, virtual_stage)

    def layer_spec(index: int, stock: Any) -> Any:
        layer, modules = model.layers[index], replace(stock.submodules)  # Megatron gives alike layers one object.
        modules.self_attention = _attention_spec(layer.attention, modules.self_attention, kernels, norm)
        # Transformer Engine fuses this norm into the first matmul of Megatron's own attention module.
        if not kernels.te or not isinstance(layer.attention, SelfAttention):
            modules.input_layernorm = norm
        if not kernels.te:
            modules.pre_mlp_layernorm = norm
        if layer.experts:
            router = partial(Router, layer.experts, index)
            modules.mlp = partial(modules.mlp, submodules=replace(modules.mlp.keywords["submodules"], router=router))
            # Checkpoints follow Transformer Engine's names, and it fuses this norm only in dense layers.
            modules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        return replace(stock, submodules=modules)

    layers = [layer_spec(index, stock) for index, stock in enumerate(spec.layer_specs, first)]
    return replace(spec, layer_specs=layers, layer_norm=spec.layer_norm if kernels.te else norm)


def _attention_spec(block: Attention, stock: Any, kernels: Kernels, norm: type[RMSNorm]) -> Any:
    match block:
        case LatentAttention():
            return ModuleSpec(TreeLatentAttention, {"block": block})
        case GatedDeltaNet():
            rule = fla_delta_rule if kernels.fla else torch_delta_rule
            return ModuleSpec(TreeGatedDeltaNet, {"block": block, "rule": rule})
    modules = replace(stock.submodules, core_attention=TreeAttention)
    if block.qk_norm and not kernels.te:
        modules.q_layernorm = modules.k_layernorm = norm
    if block.output_bias:  # Megatron's option for it would give the MLP biases too.
        modules.linear_proj = partial(_with_bias, modules.linear_proj)
    return replace(stock, submodules=modules)


def _with_bias(linear: Any, *sizes: int, **options: Any) -> Any:
    return linear(*sizes, **options | {"bias": True})
