"""Linear layers for decoding on a CPU, where a matmul has so few rows that reading the weight is most of its time."""

from functools import partial

import torch
from torch import Tensor

from megarl.platform.torch_patches import MIN_ONEDNN_ELEMENTS

_FEW_ROWS = 64


def use_cpu_linears(model: torch.nn.Module) -> None:
    """Make the model's large float32 linear layers multiply few rows on oneDNN, if torch has it."""
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    for layer in layers if torch.backends.mkldnn.is_available() else ():
        if layer.weight.dtype == torch.float32 and layer.weight.numel() >= MIN_ONEDNN_ELEMENTS:
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def _forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    if not 1 < len(rows) <= _FEW_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    # oneDNN reads its inputs in place and repacks its weight, so the two swap roles.
    outputs = torch.ops.mkldnn._linear_pointwise(layer.weight, rows.T.contiguous().T, None, "none", [], "")
    outputs = outputs.T.contiguous()
    return (outputs if layer.bias is None else outputs.add_(layer.bias)).view(*inputs.shape[:-1], -1)
