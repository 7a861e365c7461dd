"""FP8 training emulated on plain transformers, which shows how much error FP8 itself puts into a gradient."""

from functools import partial

import torch
from torch.nn.functional import linear

from tests.support import oracle

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# Two FP8 runs with different scales round differently, so their errors agree in size only.
ERROR_MARGIN = 1.5
# Rounding adds noise, but hardly changes a gradient's length along its true direction.
SCALE_TOLERANCE = 0.15


def round_to_fp8(tensor, dtype, per_row):
    """Round through `dtype`, with one scale for the tensor, or a power of two for each row as block recipes use."""
    amax = tensor.abs().amax(dim=-1, keepdim=True) if per_row else tensor.abs().max()
    scale = torch.finfo(dtype).max / amax.clamp(min=1e-30)
    scale = scale.log2().floor().exp2() if per_row else scale
    return (tensor * scale).to(dtype).float() / scale


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight, gradient_dtype, per_row):
        inputs, weight = round_to_fp8(inputs, E4M3, per_row), round_to_fp8(weight, E4M3, per_row)
        ctx.save_for_backward(inputs, weight)
        ctx.rounding = gradient_dtype, per_row
        return linear(inputs, weight)

    @staticmethod
    def backward(ctx, gradient):
        (inputs, weight), gradient = ctx.saved_tensors, round_to_fp8(gradient, *ctx.rounding)
        return gradient @ weight, gradient.flatten(0, -2).T @ inputs.flatten(0, -2), None, None


def emulate_fp8(model, gradient_dtype, per_row=False):
    """Round both operands of every matmul in the transformer layers to FP8, forward and backward."""
    for module in model.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            assert module.bias is None
            module.forward = lambda inputs, m=module: _Fp8Matmul.apply(inputs, m.weight, gradient_dtype, per_row)


def emulated_gradients(config, steps, gradient_dtype, per_row=False):
    """Return Adam's first moments after the oracle has trained in emulated FP8."""
    patch = partial(emulate_fp8, gradient_dtype=gradient_dtype, per_row=per_row)
    return oracle.train(config, steps, patch_model=patch).moments


def assert_only_fp8_rounding(gradients, exact, emulated):
    """Assert that FP8 was in use, and that it explains the error in each weight matrix's gradient."""
    for name, true in exact.items():
        if true.dim() == 1:  # A norm's gradient has too few elements for its error to average out.
            continue
        error, expected_error = (float((side[name] - true).norm() / true.norm()) for side in (gradients, emulated))
        scale = float((gradients[name] * true).sum() / true.square().sum())
        assert abs(scale - 1) < SCALE_TOLERANCE, f"{name} is scaled by {scale:.2f}"
        assert error < ERROR_MARGIN * expected_error, (
            f"{name} is {error:.0%} off, and FP8 explains {expected_error:.0%}"
        )
        assert error > expected_error / 3, f"{name} is too exact to have been computed in FP8"
