"""Seeded properties of the planner, the tree and its attention."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from megarl.core.records import Row
from megarl.models.attention.tree import QueryRun, plan_blocks, tree_attention
from megarl.models.layout import Layout
from megarl.rollout.group_metadata import build_index, describe_group
from megarl.trainer.batching.packing import plan_microbatches
from megarl.trainer.batching.tree import build_tree


def layout(dp=1, pp=1, vpp=1, cp=1, tp=1):
    return Layout(tp, pp, cp, 1, dp, (1,) * (pp * vpp), tp > 1)


def index_of(groups):
    return build_index([describe_group(rows, range(len(rows)), [0.0] * len(rows)) for rows in groups])


def random_groups(rng):
    """Few distinct tokens, so that rows branch off each other, repeat and contain each other at any depth."""
    kinds, groups, seen = rng.integers(2, 5), [], [np.zeros(0, int)]

    def extend(low):
        base = seen[rng.integers(len(seen))]
        return np.concatenate([base[: rng.integers(len(base) + 1)], rng.integers(kinds, size=rng.integers(low, 14))])

    for _ in range(rng.integers(1, 7)):
        prompt, rows = extend(1), []
        for _ in range(rng.integers(1, 7)):
            rows.append(Row(prompt, rng.integers(kinds, size=rng.integers(1, 10))))
            seen.append(np.concatenate([prompt, rows[-1].output_ids]))
            prompt = [prompt, seen[-1], extend(1)][rng.choice([0, 0, 0, 1, 2])]
        groups.append(rows)
    return groups


def prefixes(sequences):
    return {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}


@pytest.mark.parametrize("share", [True, False])
def test_a_tree_holds_each_prefix_once_and_every_row_whole(share):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        sequences = [row.input_ids for rows in random_groups(rng) for row in rows]
        multiple = rng.integers(1, 9)
        tree = build_tree(sequences, share, multiple)
        for sequence, path in zip(sequences, tree.paths, strict=True):
            assert tree.tokens[path].tolist() == sequence.tolist(), seed
            assert tree.positions[path].tolist() == list(range(len(sequence))), seed
        assert tree.size == (len(prefixes(sequences)) if share else sum(map(len, sequences))), seed
        assert len(tree.tokens) % multiple == 0 and len(tree.tokens) - tree.size < multiple, seed
        ends = [place for s in tree.segments for place in s.path[len(s.path) - s.length :]]
        assert ends == list(range(len(tree.tokens))), seed
        if share:
            leaves = set(map(tuple, sequences)) - prefixes([sequence[:-1] for sequence in sequences])
            assert sum(segment.start < tree.size for segment in tree.segments) == len(leaves), seed


@pytest.mark.parametrize("share", [True, False])
def test_a_plan_holds_each_row_once_within_the_budget(share):
    for seed in range(400):
        rng = np.random.default_rng(seed)
        groups = random_groups(rng)
        inputs = [row.input_ids for rows in groups for row in rows]
        chosen = np.flatnonzero(rng.random(len(inputs)) < 0.8)
        pp, max_tokens = rng.integers(1, 4), rng.integers(1, 90)
        shape = layout(rng.integers(1, 5), pp, rng.integers(1, 3) if pp > 1 else 1, *rng.integers(1, 3, 2))
        plan = plan_microbatches(index_of(groups), chosen, shape, max_tokens, share)
        batches = [batch for rank in plan for batch in rank]
        assert sorted(row for batch in batches for row in batch) == chosen.tolist(), seed
        assert len(plan) == shape.dp and len({len(rank) for rank in plan}) == 1, seed
        assert shape.vpp == 1 or len(plan[0]) % shape.pp == 0, seed
        for batch in filter(len, batches):
            tree = build_tree([inputs[row] for row in batch], share, shape.token_multiple)
            runs_alone = tree.size == max(len(inputs[row]) for row in batch)
            assert len(tree.tokens) <= max_tokens * shape.cp or runs_alone, seed


def unrelated(*lengths):
    return [[Row(np.full(length, n), np.zeros(1, int))] for n, length in enumerate(lengths)]


def test_rows_that_nearly_fill_the_budget_each_get_a_micro_batch():
    (batches,) = plan_microbatches(index_of(unrelated(*[7] * 8)), np.arange(8), layout(), 8, True)
    assert [len(batch) for batch in batches] == [1] * 8


def test_skewed_lengths_give_every_rank_as_many_micro_batches():
    plan = plan_microbatches(index_of(unrelated(100, 90, 80, 70, 1, 1)), np.arange(6), layout(dp=3), 100, True)
    assert [len(rank) for rank in plan] == [2, 2, 2]


def samples(prompt, count=8, length=11):
    return [Row(prompt, np.full(length, n)) for n in range(count)]


@pytest.mark.parametrize(
    ("budget", "dp", "sizes"), [(400, 1, [360]), (250, 1, [180] * 2), (140, 1, [140] * 4), (400, 4, [140] * 4)]
)
def test_groups_stay_whole_unless_the_budget_or_an_idle_rank_splits_them(budget, dp, sizes):
    groups = [samples(np.full(100, n)) for n in range(2)]
    inputs = [row.input_ids for rows in groups for row in rows]
    plan = plan_microbatches(index_of(groups), np.arange(16), layout(dp), budget, True)
    assert [build_tree([inputs[row] for row in batch], True).size for rank in plan for batch in rank] == sizes


@pytest.mark.parametrize(
    ("prompt", "most", "sizes"), [(100, 400, [180] * 2), (100, 140, [140] * 4), (1, 400, [41] * 4)]
)
def test_a_micro_batch_passes_its_usual_size_only_to_share_much(prompt, most, sizes):
    groups = [samples(np.full(prompt, n)) for n in range(2)]
    inputs = [row.input_ids for rows in groups for row in rows]
    (batches,) = plan_microbatches(index_of(groups), np.arange(16), layout(), most, True, usual_tokens=41)
    assert [build_tree([inputs[row] for row in batch], True).size for batch in batches] == sizes


def test_a_prefix_common_to_several_groups_counts_once():
    groups = [samples(np.array([*[9] * 100, n]), count=2, length=5) for n in range(6)]
    (batches,) = plan_microbatches(index_of(groups), np.arange(12), layout(), 100 + 6 * 9, True)
    assert len(batches) == 1


@pytest.mark.parametrize("seed", range(6))
def test_tree_attention_equals_attention_on_each_row(seed):
    rng = np.random.default_rng(seed)
    sequences = [row.input_ids for rows in random_groups(rng) for row in rows]
    sequences.append(np.concatenate([sequences[0], rng.integers(3, size=600)]))  # Cut into several runs.
    tree = build_tree(sequences, share_prefixes=True)
    torch.manual_seed(seed)
    inputs = [torch.randn(tree.size, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (6, 2, 2)]
    blocks = plan_blocks([QueryRun(s.start, s.length, s.path) for s in tree.segments], torch.device("cpu"))
    output = tree_attention(*inputs, blocks)
    ours = torch.cat([output[path] for path in tree.paths])
    by_row = [[x[path].transpose(0, 1) for x in inputs] for path in tree.paths]
    theirs = torch.cat(
        [F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True) for x in by_row], 1
    ).transpose(0, 1)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(theirs, inputs, weights))


def test_ranks_are_balanced_by_attention_too():
    index, rows = index_of(unrelated(800, *[100] * 16)), np.arange(17)
    by_tokens, by_work = (plan_microbatches(index, rows, layout(dp=2), 9999, True, None, cost) for cost in (0, 1 / 200))
    assert [len(batches[0]) for batches in by_tokens] == [5, 12] and [len(batches[0]) for batches in by_work] == [1, 16]


def test_a_pipeline_gets_many_micro_batches_with_the_lightest_at_its_ends():
    index = index_of(unrelated(*range(10, 90, 10)))
    (batches,) = plan_microbatches(index, np.arange(8), layout(pp=2), 9999, True)
    assert [int(index.input_length[batch].sum()) for batch in batches] == [20, 40, 60, 80, 70, 50, 30, 10]
