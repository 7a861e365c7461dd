"""Plain torch in place of the GPU's attention kernel, and a CPU run that is given a GPU's choices."""

from itertools import pairwise

import torch

from megarl.launch import preflight
from megarl.models.attention import varlen as varlen_attention
from megarl.models.kernels import Kernels


def _sequences(query, key, call, bottom_right):
    """Yield each sequence's queries and keys, and its masked scores as [heads, queries, keys]."""
    assert (call.query_bounds[-1], call.key_bounds[-1]) == (len(query), len(key))
    for (q0, q1), (k0, k1) in zip(*(pairwise(x.tolist()) for x in (call.query_bounds, call.key_bounds)), strict=True):
        assert 0 < q1 - q0 <= call.max_queries and 0 < k1 - k0 <= call.max_keys
        scores = torch.einsum("qhd,khd->hqk", query[q0:q1].float(), _per_head(key[k0:k1], query)) / key.shape[2] ** 0.5
        if call.is_causal:
            visible = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril((k1 - k0) - (q1 - q0) if bottom_right else 0)
            scores = scores.masked_fill(~visible, -torch.inf)
        yield slice(q0, q1), slice(k0, k1), scores


def _per_head(keys, query):
    return keys.float().repeat_interleave(query.shape[1] // keys.shape[1], 1)


def stand_in_for_the_kernel(set_attribute=setattr, bottom_right=True):
    def forward(query, key, value, call):
        outputs, lses = [], []
        for _, keys, scores in _sequences(query, key, call, bottom_right):
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), _per_head(value[keys], query)))
            lses.append(scores.logsumexp(2))
        return torch.cat(outputs).to(query.dtype), torch.cat(lses, 1)

    def backward(grad, inputs, results, call):
        """As FlashAttention does, take the softmax's denominator and the output as given."""
        output, lse = results
        assert grad.is_contiguous() and output.is_contiguous() and lse.is_contiguous()
        with torch.enable_grad():
            query, key, value = inputs = [tensor.detach().requires_grad_() for tensor in inputs]
            total, along_output = 0, (grad.float() * output).sum(2).T
            for queries, keys, scores in _sequences(query, key, call, bottom_right):
                along_values = torch.einsum("qhd,khd->hqk", grad[queries].float(), _per_head(value[keys], query))
                total += (
                    (scores - lse[:, queries, None]).exp() * (along_values - along_output[:, queries, None])
                ).sum()
            return torch.autograd.grad(total, inputs)

    set_attribute(varlen_attention, "kernel_forward", forward)
    set_attribute(varlen_attention, "kernel_backward", backward)


def use_kernels(choices, stop):
    """Make this rank use the given kernels. Pass it as the `inject` of `replay`."""
    stand_in_for_the_kernel()
    preflight.choose_kernels = lambda *_: Kernels(**choices)
