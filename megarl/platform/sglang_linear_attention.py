"""Torch in place of the compiled kernels that SGLang's Qwen3.5 calls on a CPU. They need AMX, and a build for it.

Each function has the name and the arguments of the kernel that it replaces. SGLang's states are [value_dim, key_dim].
"""

import sys
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.platform.delta_rule import DeltaInputs, run_one_token, run_sequences


def register_kernels() -> None:
    """Put the replacements where SGLang looks for its kernels. Call before SGLang is imported."""
    module = sys.modules["sgl_kernel.mamba"] = ModuleType("sgl_kernel.mamba")
    for function in (causal_conv1d_fn_cpu, causal_conv1d_update_cpu, chunk_gated_delta_rule_cpu):
        setattr(module, function.__name__, function)
    for operator in (
        fused_gdn_gating_cpu,
        fused_sigmoid_gating_delta_rule_update_cpu,
        fused_qkvzba_split_reshape_cat_contiguous_cpu,
        fused_qk_gemma_rmsnorm_cpu,
        fused_qk_gemma_rmsnorm_with_gate_cpu,
        fused_sigmoid_mul_cpu,
    ):
        setattr(torch.ops.sgl_kernel, operator.__name__, operator)


def causal_conv1d_fn_cpu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: Any,
) -> Tensor:
    """Convolve packed requests, [channels, tokens], and keep each one's last inputs."""
    outputs, requests = [], x.split_with_sizes(query_start_loc.diff().tolist(), 1)
    for request, slot, is_continued in zip(requests, cache_indices.tolist(), has_initial_state, strict=True):
        history = conv_states[slot].to(x.dtype)
        inputs = torch.cat([history if is_continued else torch.zeros_like(history), request], 1)
        conv_states[slot] = inputs[:, request.shape[1] :]
        outputs.append(F.conv1d(inputs, weight[:, None], bias, groups=len(weight)))
    return F.silu(torch.cat(outputs, 1))


def causal_conv1d_update_cpu(
    x: Tensor, states: Tensor, weight: Tensor, _bias: None, _activation: str, conv_state_indices: Tensor
) -> Tensor:
    """Convolve one token of each request, [requests, channels]."""
    window = torch.cat([states[conv_state_indices].to(x.dtype), x[..., None]], 2)
    states[conv_state_indices] = window[..., 1:].to(states.dtype)
    return F.silu((window.float() * weight).sum(2)).to(x.dtype)


def fused_gdn_gating_cpu(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decays and the rates, [1, tokens, heads]."""
    return (-A_log.float().exp() * F.softplus(a.float() + dt_bias))[None], b.float().sigmoid()[None]


def chunk_gated_delta_rule_cpu(
    initial_state: Tensor, cu_seqlens: Tensor, initial_state_indices: Tensor, **tensors: Any
) -> tuple[Tensor, None, None]:
    """Run packed requests, and update their states in place."""
    inputs = DeltaInputs(*(tensors[name][0] for name in ("q", "k", "v", "g", "beta")))
    output, states = run_sequences(inputs, initial_state[initial_state_indices].mT, cu_seqlens.diff().tolist())
    initial_state[initial_state_indices] = states.mT.to(initial_state.dtype)
    return output[None], None, None


def fused_sigmoid_gating_delta_rule_update_cpu(
    initial_state_source: Tensor, initial_state_indices: Tensor, **tensors: Any
) -> Tensor:
    """Run one token of each request, and update their states in place."""
    rates = fused_gdn_gating_cpu(*(tensors[name] for name in ("A_log", "a", "b", "dt_bias")))
    inputs = DeltaInputs(*(tensor[0] for tensor in (tensors["q"], tensors["k"], tensors["v"], *rates)))
    output, states = run_one_token(inputs, initial_state_source[initial_state_indices].mT)
    initial_state_source[initial_state_indices] = states.mT.to(initial_state_source.dtype)
    return output[None]


def fused_qkvzba_split_reshape_cat_contiguous_cpu(
    qkvz: Tensor, ba: Tensor, key_heads: int, heads: int, key_dim: int, value_dim: int
) -> tuple[Tensor, ...]:
    """Split the projections' outputs into the convolution's input, the gate, and the two rates' inputs."""
    qkv, gate = qkvz.split_with_sizes([2 * key_heads * key_dim + heads * value_dim, heads * value_dim], 1)
    return qkv, gate.unflatten(1, (heads, value_dim)), *ba.chunk(2, 1)


def fused_qk_gemma_rmsnorm_cpu(
    query: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, epsilon: float, head_dim: int
) -> tuple[Tensor, ...]:
    """Apply a zero-centered RMSNorm to each head, and return [tokens, heads, head_dim] twice."""

    def norm(heads: Tensor, weight: Tensor) -> Tensor:
        by_head = heads.float().reshape(len(heads), -1, head_dim)
        return F.rms_norm(by_head, [head_dim], 1 + weight.float(), epsilon).to(heads.dtype)

    return norm(query, query_weight), norm(key, key_weight)


def fused_qk_gemma_rmsnorm_with_gate_cpu(
    gated: Tensor, key: Tensor, query_weight: Tensor, key_weight: Tensor, epsilon: float, head_dim: int, heads: int
) -> tuple[Tensor, ...]:
    """Do the same where each query is followed by its gate, and return the gates too."""
    query, gate = gated.unflatten(1, (heads, 2, head_dim)).unbind(2)
    return *fused_qk_gemma_rmsnorm_cpu(query, key, query_weight, key_weight, epsilon, head_dim), gate.contiguous()


def fused_sigmoid_mul_cpu(output: Tensor, gate: Tensor) -> Tensor:
    """Apply attention's gate in place."""
    return output.mul_(gate.sigmoid().view(output.shape))
