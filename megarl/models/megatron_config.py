"""A model's shape, layout and kernels as Megatron's TransformerConfig."""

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
    options = _kernel_options(kernels)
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
    if model.experts:
        options |= {
            "num_moe_experts": model.experts.count,
            "moe_router_topk": model.experts.per_token,
            "moe_router_pre_softmax": not model.experts.normalize,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
            "moe_ffn_hidden_size": model.ffn,
            "moe_grouped_gemm": kernels.te,
            "moe_permute_fusion": kernels.te and kernels.gpu_fusions,
            "expert_tensor_parallel_size": 1,
        }
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.ffn,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_epsilon,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=model.qkv_bias,
        qk_layernorm=model.qk_norm,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        sequence_parallel=layout.sequence_parallel,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # The only one that takes lengths that vary.
        calculate_per_token_loss=True,  # Gradients are summed, not averaged, over micro-batches and ranks.
        perform_initialization=False,
        **options,
    )


def _kernel_options(kernels: Kernels) -> dict[str, Any]:
    options: dict[str, Any] = {
        "transformer_impl": "transformer_engine" if kernels.te else "local",
        "bias_activation_fusion": kernels.gpu_fusions,
        "gradient_accumulation_fusion": kernels.fused_accumulation,
        # With the cache, each call of a schedule would overwrite the gradients of the calls before it,
        # and the FP8 copies would stay on a GPU that the servers need.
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
    if kernels.fp8_recipe == "delayed":  # Megatron's default would clip at the last micro-batch's largest value.
        options |= {"fp8_amax_history_len": 1024, "fp8_amax_compute_algo": "max"}
    return options
