"""The GPU's attention path, with plain torch in place of the FlashAttention kernel."""

from functools import partial

import numpy as np
import pytest
import torch

from megarl.core.errors import RunError
from megarl.models.attention.tree import QueryRun
from megarl.models.attention.varlen import plan_runs, varlen_attention
from megarl.models.attention.varlen_check import _SHARED, check_varlen_attention
from megarl.trainer.batching.tree import build_tree
from tests.planning.shapes import MODEL
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.kernels import stand_in_for_the_kernel, use_kernels
from tests.support.ranks import replay

CPU = torch.device("cpu")


@pytest.mark.parametrize("copies", [0, 2, 10_000])
@pytest.mark.parametrize("share", [True, False])
def test_attention_over_query_runs_equals_a_dense_mask(share, copies, monkeypatch):
    stand_in_for_the_kernel(monkeypatch.setattr)
    tree = build_tree([np.array(row["prompt_ids"] + row["output_ids"]) for row in STEPS[0]], share, multiple=16)
    size, visible = len(tree.tokens), torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for path in [*tree.paths, np.arange(tree.size, size)]:
        for n, token in enumerate(path):
            visible[token, path[: n + 1]] = True
    runs = plan_runs([QueryRun(s.start, s.length, s.path) for s in tree.segments], CPU, copies)
    inputs = [torch.randn(size, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    dense = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in inputs), visible, enable_gqa=True
    )
    ours, grad = varlen_attention(*inputs, runs), torch.randn(size, 4, 8)
    torch.testing.assert_close(ours, dense.transpose(0, 1))
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, grad) for x in (ours, dense.transpose(0, 1))))
    assert bool(runs.shared) == (share and copies < 10_000)


def test_no_key_is_copied_for_64_samples_of_a_long_prompt():
    tree = build_tree([np.r_[np.zeros(30_000, int), n, n] for n in range(1, 65)], share_prefixes=True)
    plan = plan_runs([QueryRun(s.start, s.length, s.path) for s in tree.segments], CPU)
    assert [call.keys for call in (plan.own, *plan.shared)] == [slice(0, 30_128), slice(0, 30_000)]


@pytest.mark.parametrize("seed", range(5))
def test_no_call_has_more_keys_than_the_memory_plan_allows(seed):
    rng, rows = np.random.default_rng(seed), [np.zeros(0, int)]
    for token in range(60):  # Each row branches off an earlier one, at any depth.
        parent = rows[rng.integers(len(rows))]
        rows.append(np.r_[parent[: rng.integers(len(parent) + 1)], np.full(2 ** rng.integers(9), token)])
    tree = build_tree(rows[1:], share_prefixes=True)
    plan = plan_runs([QueryRun(s.start, s.length, s.path) for s in tree.segments], CPU)
    assert plan.shared and all(call.key_bounds[-1] <= 3 * tree.size for call in (plan.own, *plan.shared))


def test_the_self_check_takes_every_path():
    plan = plan_runs(_SHARED, CPU)
    kinds = [(type(call.queries), type(call.keys)) for call in (plan.own, *plan.shared)]
    assert kinds == [(slice, torch.Tensor), (torch.Tensor, torch.Tensor), (slice, slice)]


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("qwen3", 2, {"parallel.cp": 2, "train.recompute": "full"}),
        ("qwen3_moe", 2, {"parallel.ep": 2, "train.max_tokens": 12, "train.minibatch_rows": 16}),
        pytest.param("llama", 4, {"parallel.pp": 2, "parallel.vpp": 2, "train.max_tokens": 20}, marks=pytest.mark.full),
        pytest.param("qwen2", 4, {"parallel.tp": 2, "algorithm.advantage": "gae"}, marks=pytest.mark.full),
    ],
)
def test_a_gpus_attention_and_overlap_give_the_oracles_update(family, ranks, settings, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family), settings | {"parallel.overlap": True})
    replay(config, ranks, partial(use_kernels, {"varlen_attention": True}))
    assert_matches_oracle(config)


def test_the_self_check_catches_a_top_left_mask(monkeypatch):
    stand_in_for_the_kernel(monkeypatch.setattr)
    check_varlen_attention(MODEL, CPU)
    stand_in_for_the_kernel(monkeypatch.setattr, bottom_right=False)
    with pytest.raises(RunError, match="off SDPA"):
        check_varlen_attention(MODEL, CPU)


@pytest.mark.parametrize("copies", [0, 2])
def test_the_real_kernel_call_runs_on_the_meta_device(copies):
    meta = torch.device("meta")
    runs = plan_runs([QueryRun(0, 5, np.arange(5)), QueryRun(5, 3, np.r_[:2, 5:8])], meta, copies)
    inputs = [torch.empty(8, n, 64, dtype=torch.bfloat16, device=meta, requires_grad=True) for n in (4, 2, 2)]
    output = varlen_attention(*inputs, runs)
    assert [x.shape for x in (output, *torch.autograd.grad(output.sum(), inputs))] == [
        x.shape for x in inputs[:1] + inputs
    ]
