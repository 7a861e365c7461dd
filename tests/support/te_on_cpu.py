"""Transformer Engine on a CPU. Its Python runs unmodified, and torch stands in for its kernels.

So this checks wiring, names and gradients' paths, and no kernel.
"""

import sys
from types import SimpleNamespace

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex

from megarl.platform.megatron_patches import _on_cpu, _Overlay

REFERENCE_FP8 = "transformer_engine.pytorch.custom_recipes.reference_current_scaling.current_scaling_ref_factory"


def matmul(a, transpose_a, b, transpose_b):
    return (b.flatten(0, -2).T if transpose_b else b) @ (a.T if transpose_a else a.flatten(0, -2))


def write(target, result, accumulate):
    return target.add_(result) if accumulate else target.copy_(result)


def gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, bias_dtype, gelu, gelu_in, grad, *rest, **_):
    assert quantizer is None and not gelu
    result, (_workspace, _size, accumulate, *_) = matmul(a, transpose_a, b, transpose_b), rest
    result = result if bias is None or grad else result + bias
    bias_grad = b.flatten(0, -2).sum(0) if bias is not None and grad else None
    return result if out is None else write(out, result, accumulate), bias_grad, None, None


def grouped_gemm(a, transpose_a, b, transpose_b, out, dtype, splits, bias, bias_dtype, single_output, *rest):
    _gelu_in, _grad, _workspaces, _size, accumulate, *_ = rest
    for left, right, target in zip(a, b, out[0].split(list(splits)) if single_output else out, strict=True):
        write(target, matmul(left, transpose_a, right, transpose_b), accumulate)
    return bias


def rmsnorm_fwd(x, weight, eps, out, quantizer, _dtype, _margin, is_zero_centered):
    weight = weight + is_zero_centered
    scale = (x.square().mean(-1) + eps).rsqrt()
    y = x * scale[..., None] * weight
    return y if quantizer is None else quantizer(y), None, scale


def rmsnorm_bwd(dy, x, scale, weight, _margin, is_zero_centered):
    weight = weight + is_zero_centered
    dy, unit = dy.reshape(x.shape), x * scale[..., None]
    dx = (dy * weight - unit * (dy * weight * unit).mean(-1, keepdim=True)) * scale[..., None]
    return dx, (dy * unit).flatten(0, -2).sum(0)


def rope(direction):
    """Return Transformer Engine's unfused RoPE. The backward pass rotates in the opposite direction."""
    return lambda x, angles, *_: te.attention.rope.apply_rotary_pos_emb(x, direction * angles, "sbhd", fused=False)


def swap_kernels(capability=(9, 0)):
    device = SimpleNamespace(major=capability[0], minor=capability[1])
    cuda = _Overlay(
        torch.cuda,
        is_available=lambda: True,
        current_device=lambda: "cpu",
        get_device_properties=lambda *_: device,
        is_current_stream_capturing=lambda: False,
        synchronize=lambda: None,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("empty", "zeros", "ones", "tensor", "arange", "full")}
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and vars(module).get("torch") is torch:
            module.torch = _Overlay(torch, cuda=cuda, **factories)
    torch.Tensor.is_cuda = property(lambda self: sys._getframe(1).f_globals["__name__"].startswith("transformer_e"))
    tex.generic_gemm, tex.te_general_grouped_gemm = gemm, grouped_gemm
    tex.fused_rope_forward, tex.fused_rope_backward = rope(1), rope(-1)
    for module in (tex, te.cpp_extensions, sys.modules["transformer_engine.pytorch.ops.basic.rmsnorm"]):
        module.rmsnorm_fwd, module.rmsnorm_bwd = rmsnorm_fwd, rmsnorm_bwd
    sys.modules["transformer_engine.pytorch.cpp_extensions.gemm"].get_sm_count = lambda: 1
    swap_optimizer_kernels()


def swap_optimizer_kernels():
    """FusedAdam itself runs, with its own step count and state."""

    def adam(chunk, overflow, tensors, lr, beta1, beta2, eps, step, is_decoupled, corrects_bias, weight_decay):
        assert is_decoupled and corrects_bias
        for grad, weight, first, second in zip(*tensors, strict=True):
            first.lerp_(grad, 1 - beta1), second.lerp_(grad.square(), 1 - beta2)
            direction = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + eps)
            weight.sub_(lr * (direction + weight_decay * weight))

    def l2norm(chunk, overflow, tensors, *_):
        return torch.stack([tensor.norm() for tensor in tensors[0]]).norm()[None], None

    tex.multi_tensor_adam = adam
    sys.modules["megatron.core.optimizer.clip_grads"].l2_norm_impl = l2norm
    sys.modules["megatron.core.optimizer.optimizer"].multi_tensor_scale_impl = None
