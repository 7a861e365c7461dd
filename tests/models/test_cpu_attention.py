"""A CPU's tree attention, which attends to shared keys once and merges the parts."""

import numpy as np
import pytest
import torch

from megarl.models.attention.cpu import cpu_attention, plan_cpu
from megarl.models.attention.tree import QueryRun
from megarl.trainer.batching.tree import build_tree


def runs_of(tree):
    return [QueryRun(segment.start, segment.length, segment.path) for segment in tree.segments]


def branching_rows(seed):
    """Return rows that leave earlier ones at random places. Some are long enough to be cut into several runs."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(12):
        parent = rows[random.integers(len(rows))] if rows and random.random() < 0.85 else np.zeros(0, int)
        own = random.integers(1000, size=random.choice([1, 7, 40, 300]))
        rows.append(np.r_[parent[: random.integers(len(parent) + 1)], own])
    return rows


@pytest.mark.parametrize(("seed", "shortest"), [(0, 1), (1, 16), (2, 128), (3, 10_000)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 1e-2)])
def test_the_output_and_the_gradients_equal_those_of_a_dense_mask(seed, shortest, dtype, tolerance):
    tree = build_tree(branching_rows(seed), share_prefixes=True, multiple=16)
    size, visible = len(tree.tokens), torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for segment in tree.segments:
        for depth, token in enumerate(segment.path):
            visible[token, segment.path[: depth + 1]] = True
    torch.manual_seed(seed)
    query, key_value, grad = (torch.randn(size, *heads, 8).to(dtype) for heads in ([6], [2, 2], [6]))
    inputs = [tensor.requires_grad_() for tensor in (query, *key_value.unbind(1))]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    dense = torch.nn.functional.scaled_dot_product_attention(
        *(tensor.transpose(0, 1) for tensor in exact), visible, enable_gqa=True
    ).transpose(0, 1)
    ours = cpu_attention(*inputs, plan := plan_cpu(runs_of(tree), shortest))
    found, expected = (
        (ours, *torch.autograd.grad(ours, inputs, grad)),
        (dense, *torch.autograd.grad(dense, exact, grad)),
    )
    assert all((a - b).norm() / b.norm() < tolerance for a, b in zip(found, expected, strict=True))
    assert bool(plan.shared) == (shortest < 10_000)


@pytest.mark.parametrize("samples", [8, 64])
def test_no_key_of_a_long_prompt_is_copied_for_its_samples(samples):
    tree = build_tree([np.r_[np.zeros(8192, int), [n] * 32] for n in range(1, samples + 1)], share_prefixes=True)
    plan = plan_cpu(runs_of(tree))
    assert all(isinstance(keys, slice) for _, keys in plan.shared)
    assert sum(block.keys.numel() for block in plan.blocks) == tree.size
