"""Plain torch in place of the GPU's attention kernel, and a CPU run that is given a GPU's choices."""

from itertools import pairwise

import torch

from megarl.launch import preflight
from megarl.models.attention import varlen as varlen_attention
from megarl.models.kernels import Kernels


def attend(query, key, value, runs, bottom_right=True):
    outputs = []
    for (q0, q1), (k0, k1) in zip(
        pairwise(runs.query_bounds.tolist()), pairwise(runs.key_bounds.tolist()), strict=True
    ):
        assert 0 < q1 - q0 <= runs.max_queries and k1 - k0 <= runs.max_keys
        visible = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril((k1 - k0) - (q1 - q0) if bottom_right else 0)
        heads = (x.float().transpose(0, 1) for x in (query[q0:q1], key[k0:k1], value[k0:k1]))
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*heads, visible, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1).to(query.dtype).contiguous()


def stand_in_for_the_kernel(set_attribute=setattr, bottom_right=True):
    def forward(query, key, value, runs):
        return attend(query, key, value, runs, bottom_right), runs.key_bounds  # The second takes the place of the LSE.

    def backward(grad, inputs, results, runs):
        assert results[0].shape == grad.shape and torch.equal(results[1], runs.key_bounds), "not this call's results"
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
            return torch.autograd.grad(attend(*inputs, runs, bottom_right), inputs, grad)

    set_attribute(varlen_attention, "kernel_forward", forward)
    set_attribute(varlen_attention, "kernel_backward", backward)


def use_kernels(choices, stop):
    """Make this rank use the given kernels. Pass it as the `inject` of `replay`."""
    stand_in_for_the_kernel()
    preflight.choose_kernels = lambda *_: Kernels(**choices)
