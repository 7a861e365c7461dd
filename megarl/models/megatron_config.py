"""Translating a model's architecture, parallel layout and kernels into Megatron's TransformerConfig."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig

from megarl.models.architecture import Architecture
from megarl.models.kernels import Kernels
from megarl.models.layout import Layout


def transformer_config(
    model: Architecture, layout: Layout, dtype: torch.dtype, recompute: bool, kernels: Kernels
) -> TransformerConfig:
    """Return the config of the whole model. `recompute` turns on activation checkpointing for every layer."""
    options = _layer_options(model, kernels) | _kernel_options(kernels)
    if layout.pp > 1:
        stages = [["decoder"] * layers for layers in layout.stage_layers]
        stages[0].insert(0, "embedding")
        stages[-1].append("loss")
        options |= {"pipeline_model_parallel_layout": stages}
    if layout.vpp > 1:
        # Batched sends deadlock the interleaved schedule when lengths vary.
        options |= {
            "virtual_pipeline_model_parallel_size": layout.vpp,
            "overlap_p2p_comm": True,
            "batch_p2p_comm": False,
        }
    if recompute:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=len(model.layers),
        hidden_size=model.hidden,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        layernorm_zero_centered_gamma=model.zero_centered_norms,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep if model.experts else 1,
        sequence_parallel=layout.sequence_parallel,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # The only dispatcher that allows variable lengths.
        calculate_per_token_loss=True,  # Gradients are summed, not averaged, over micro-batches and ranks.
        perform_initialization=False,
        **options,
    )


def _layer_options(model: Architecture, kernels: Kernels) -> dict[str, Any]:
    """Merge the options of all the model's blocks. Megatron builds every layer from one config."""
    options: dict[str, Any] = {}
    for block in model.distinct_blocks:
        for name, value in block.megatron_options(kernels).items():
            if options.setdefault(name, value) != value:
                raise ValueError(f"The layers of {model.family} need both {name}={options[name]} and {name}={value}.")
    if model.experts:
        options.setdefault("ffn_hidden_size", model.experts.ffn)
        if not model.has_uniform_layers:  # A list also makes Megatron's checkpoints store each layer on its own.
            options["moe_layer_freq"] = [int(layer.experts is not None) for layer in model.layers]
    return options


def _kernel_options(kernels: Kernels) -> dict[str, Any]:
    options: dict[str, Any] = {
        "transformer_impl": "transformer_engine" if kernels.te else "local",
        "bias_activation_fusion": kernels.gpu_fusions,
        "gradient_accumulation_fusion": kernels.fused_accumulation,
        # With the cache, the weights' FP8 copies would stay on a GPU that the servers need.
        "disable_parameter_transpose_cache": True,
    }
    if kernels.fp8_recipe:
        options |= {
            "fp8": kernels.fp8_format,
            "fp8_recipe": kernels.fp8_recipe,
            "first_last_layers_bf16": any(kernels.bf16_layers),
            "num_layers_at_start_in_bf16": kernels.bf16_layers[0],
            "num_layers_at_end_in_bf16": kernels.bf16_layers[1],
        }
    if kernels.fp8_recipe == "delayed":  # Megatron's default takes the amax from the last micro-batch alone.
        options |= {"fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"}
    return options
