"""The GPU's attention path, with plain torch in place of the FlashAttention kernel."""

from functools import partial

import numpy as np
import pytest
import torch

from megarl.core.errors import RunError
from megarl.models.attention.tree import QueryRun
from megarl.models.attention.varlen import check_varlen_attention, plan_runs, varlen_attention
from megarl.models.blocks.self_attention import MAX_GATHERED_KEYS
from megarl.trainer.batching.tree import build_tree
from tests.planning.shapes import MODEL
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.kernels import stand_in_for_the_kernel, use_kernels
from tests.support.ranks import replay

CPU = torch.device("cpu")


@pytest.mark.parametrize("budget", [1, 60, 10_000])
@pytest.mark.parametrize("share", [True, False])
def test_attention_over_query_runs_equals_a_dense_mask(share, budget, monkeypatch):
    stand_in_for_the_kernel(monkeypatch.setattr)
    tree = build_tree([np.array(row["prompt_ids"] + row["output_ids"]) for row in STEPS[0]], share, multiple=16)
    size, visible = len(tree.tokens), torch.zeros(len(tree.tokens), len(tree.tokens), dtype=torch.bool)
    for path in [*tree.paths, np.arange(tree.size, size)]:
        for n, token in enumerate(path):
            visible[token, path[: n + 1]] = True
    runs = plan_runs([QueryRun(s.start, s.length, s.path) for s in tree.segments], size, CPU, budget)
    inputs = [torch.randn(size, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    dense = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in inputs), visible, enable_gqa=True
    )
    ours, grad = varlen_attention(*inputs, runs), torch.randn(size, 4, 8)
    torch.testing.assert_close(ours, dense.transpose(0, 1))
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, grad) for x in (ours, dense.transpose(0, 1))))
    assert all((call.keys is None) == (not share) for call in runs.calls)
    assert (len(runs.calls) > 1) == (share and budget < 10_000)


def test_no_call_gathers_more_keys_than_the_budget_for_64_samples_of_a_long_prompt():
    tree = build_tree([np.r_[np.zeros(30_000, int), n, n] for n in range(1, 65)], share_prefixes=True)
    plan = plan_runs([QueryRun(s.start, s.length, s.path) for s in tree.segments], tree.size, CPU)
    assert [len(call.keys) for call in plan.calls] == [8 * 30_002] * 8 and MAX_GATHERED_KEYS < 9 * 30_002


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


@pytest.mark.parametrize("budget", [5, 10])
def test_the_real_kernel_call_runs_on_the_meta_device(budget):
    meta = torch.device("meta")
    runs = plan_runs([QueryRun(0, 5, np.arange(5)), QueryRun(5, 3, np.r_[:2, 5:8])], 8, meta, budget)
    inputs = [torch.empty(8, n, 64, dtype=torch.bfloat16, device=meta, requires_grad=True) for n in (4, 2, 2)]
    output = varlen_attention(*inputs, runs)
    assert [x.shape for x in (output, *torch.autograd.grad(output.sum(), inputs))] == [
        x.shape for x in inputs[:1] + inputs
    ]
