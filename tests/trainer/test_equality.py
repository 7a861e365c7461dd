"""Gradients and weights equal those of plain transformers, however the work is packed and split."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import oracle
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import FAMILIES, VOCABULARY, edit_config, read_jsonl

SMALL = {"train.max_tokens": 24}  # Splits trees, and is shorter than some rows.
EVERY_TERM = {"algorithm.kl_coef": 0.3, "algorithm.entropy_coef": 0.05, "rollout.temperature": 0.7}
OFFLOAD = {"train.offload_optimizer": True, "train.offload_reference": True, "algorithm.kl_coef": 0.3}

# name: family, ranks, parallel settings, other settings
LAYOUTS = {
    "dp2": ("qwen2", 2, {}, SMALL | EVERY_TERM),
    "tp2": ("qwen2", 2, {"tp": 2}, EVERY_TERM | {"train.head_chunk": 7}),
    "tp2-sp": ("qwen3", 2, {"tp": 2, "sequence_parallel": True}, SMALL),
    "tp4-over-2-kv-heads": ("qwen3", 4, {"tp": 4}, {}),
    "pp2": ("llama", 2, {"pp": 2}, SMALL | EVERY_TERM),
    "pp2-uneven": ("qwen2", 2, {"pp": 2, "stage_layers": [3, 1]}, {}),
    "pp2-vpp2": ("qwen3", 2, {"pp": 2, "vpp": 2}, EVERY_TERM),
    "cp2": ("qwen3", 2, {"cp": 2}, SMALL | EVERY_TERM),
    "ep2": ("qwen3_moe", 2, {"ep": 2}, SMALL),
    "moe-cp2": ("qwen3_moe", 2, {"cp": 2}, {}),
    "moe-tp2": ("qwen3_moe", 2, {"tp": 2}, {}),
    "recompute": ("qwen3", 1, {}, {"train.recompute": "full"}),
    "offload": ("qwen2", 2, {}, OFFLOAD),
    "tp2-pp2": ("llama", 4, {"tp": 2, "pp": 2}, SMALL),
}
MORE_LAYOUTS = {
    "dp3": ("llama", 3, {}, SMALL),
    "pp3": ("qwen3", 3, {"pp": 3}, {}),
    "tp2-cp2": ("qwen2", 4, {"tp": 2, "cp": 2, "sequence_parallel": True}, {"train.recompute": "full"}),
    "ep2-pp2": ("qwen3_moe", 4, {"ep": 2, "pp": 2}, SMALL | EVERY_TERM),
    "tp4-sp-bias": ("qwen2", 4, {"tp": 4, "sequence_parallel": True}, SMALL),
    "pp4": ("llama", 4, {"pp": 4}, SMALL),
    "cp3": ("llama", 3, {"cp": 3}, {"train.share_prefixes": False}),
    "dp2-pp2-vpp2": ("llama", 4, {"pp": 2, "vpp": 2}, SMALL | OFFLOAD | {"train.recompute": "full"}),
    "dp2-cp2": ("qwen2", 4, {"cp": 2}, SMALL | EVERY_TERM),
    "dp2-tp2": ("qwen3", 4, {"tp": 2}, SMALL | EVERY_TERM),
    "cp2-pp2": ("qwen3", 4, {"cp": 2, "pp": 2}, SMALL),
    "moe-dp2": ("qwen3_moe", 2, {}, SMALL),
    "moe-ep4": ("qwen3_moe", 4, {"ep": 4}, {}),
    "moe-ep2-dp4": ("qwen3_moe", 4, {"ep": 2}, SMALL | OFFLOAD),
    "moe-tp2-ep2": ("qwen3_moe", 4, {"tp": 2, "ep": 2}, SMALL | {"train.recompute": "full"}),
    "moe-cp2-ep2": ("qwen3_moe", 2, {"cp": 2, "ep": 2}, EVERY_TERM),
    "moe-pp2-vpp2-ep2": ("qwen3_moe", 4, {"pp": 2, "vpp": 2, "ep": 2}, SMALL),
}


def parallel(sizes):
    return {f"parallel.{name}": value for name, value in sizes.items()}


@pytest.mark.parametrize("name", [*LAYOUTS, *(pytest.param(name, marks=pytest.mark.full) for name in MORE_LAYOUTS)])
def test_every_layout_equals_the_oracle(name, tiny, tmp_path):
    family, ranks, sizes, settings = (LAYOUTS | MORE_LAYOUTS)[name]
    config = replay_config(tmp_path, tiny(family), parallel(sizes) | settings)
    replay(config, ranks)
    lines, _ = assert_matches_oracle(config)
    used = {size: lines[0][f"parallel/{size}"] for size in ("tp", "pp", "cp", "ep")}
    assert used == {size: sizes.get(size, 1) for size in used}
    assert lines[0]["parallel/dp"] * used["tp"] * used["pp"] * used["cp"] == ranks


def test_a_model_wide_enough_for_onednn(tiny, tmp_path):
    config = replay_config(tmp_path, tiny(hidden_size=256, intermediate_size=256), {"optim.lr": 3e-4})
    replay(config)
    assert_matches_oracle(config)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [True, False])
def test_every_family_equals_the_oracle(family, tied, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family, tie_word_embeddings=tied))
    replay(config)
    lines, expected = assert_matches_oracle(config)
    tokens = [sum(len(row["output_ids"]) for row in rows) for rows in STEPS]
    assert np.dot([line["train/pg_clipfrac"] for line in lines], tokens) == pytest.approx(expected.clipped)
    assert expected.clipped > 0, "the case must reach the clip"


def test_router_without_normalised_weights(tiny, tmp_path):
    config = replay_config(tmp_path, tiny("qwen3_moe", norm_topk_prob=False))
    replay(config)
    assert_matches_oracle(config)


def test_sharing_and_budget_change_only_the_tokens_computed(tiny, tmp_path):
    """Each micro-batch averaged alone, or divided by their count, would fail this."""
    tokens = {}
    for share in (True, False):
        for budget in (24, 8192):
            folder = tmp_path / f"{share}-{budget}"
            settings = {"train.share_prefixes": share, "train.max_tokens": budget}
            replay(config := replay_config(folder, tiny(), settings))
            tokens[share, budget] = assert_matches_oracle(config)[0][0]["train/tokens"]
    assert tokens[True, 8192] < tokens[True, 24] < tokens[False, 24] == tokens[False, 8192]


@pytest.mark.parametrize("mode", ["token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"])
def test_aggregation_with_dual_clip(mode, tiny, tmp_path):
    settings = {"algorithm.aggregation": mode, "algorithm.dual_clip": 1.1, "algorithm.clip_high": 0.3}
    config = replay_config(tmp_path, tiny(), settings | SMALL | {"algorithm.horizon": 12})
    replay(config, 2)
    lines, _ = assert_matches_oracle(config)
    assert any(line["train/pg_clipfrac_lower"] for line in lines), "the case must reach the dual clip"


def test_one_update_holds_exactly_the_gradient(tiny, tmp_path):
    settings = {"optim.beta1": 0, "optim.clip_grad": 1e6, "train.minibatch_rows": "null", "optim.eps": 1e-8}
    config = replay_config(tmp_path, tiny("qwen2"), settings | {"optim.lr": 1e-6}, STEPS[:1])
    replay(config)
    lines, _ = assert_matches_oracle(config, STEPS[:1])
    # Never computed: a constant group of three, a group of one and an empty response.
    assert lines[0]["train/rows"] == lines[0]["rollout/rows"] - 5


def test_ratio_against_the_samplers_logprobs(tiny, tmp_path):
    rng = np.random.default_rng(0)
    steps = [[row | {"logprobs": rng.normal(-5.6, 0.3, len(row["output_ids"])).tolist()} for row in STEPS[0]]]
    config = replay_config(tmp_path, tiny(), {"algorithm.old_logprobs": "sampler"}, steps)
    replay(config, 2)
    assert assert_matches_oracle(config, steps)[0][0]["rollout/logprob_gap"] > 0.1


@pytest.mark.parametrize(
    ("family", "ranks", "sizes"),
    [("llama", 3, {}), ("qwen3_moe", 4, {"ep": 2, "pp": 2, "vpp": 2}), ("qwen2", 4, {"tp": 2, "cp": 2})],
)
def test_ranks_with_nothing_to_do(family, ranks, sizes, tiny, tmp_path):
    """Updates with one token, with only empty or constant rows, and with one long row among short ones."""

    def row(group, length, reward):
        return {"group": group, "prompt_ids": [5], "output_ids": list(range(length)), "reward": reward}

    first = [row(0, 1, 1), row(0, 0, 0), row(1, 0, 1), row(1, 0, 0), row(2, 3, 1), row(2, 4, 1)]
    steps = [[*first, row(3, 200, 1), row(3, 1, 0)], [row(0, 2, 1), row(0, 3, 1)]]
    config = replay_config(tmp_path, tiny(family), parallel(sizes) | SMALL | {"train.minibatch_rows": 2}, steps)
    replay(config, ranks)
    lines, _ = assert_matches_oracle(config, steps)
    assert (lines[1]["train/rows"], lines[1]["train/loss"], lines[1]["train/updates"]) == (0, 0, 5)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 2.0, "high_freq_factor": 5.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 1e6},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": 5e3, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e3, **LLAMA3}},
    ],
)
def test_rope_in_both_spellings_on_one_long_chain(spelling, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    edit_config(model, remove=["rope_parameters"])
    edit_config(model, **spelling)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=500).tolist()
    rows = [{"group": 0, "prompt_ids": ids[:400], "output_ids": ids[400:end], "reward": end} for end in (450, 500)]
    config = replay_config(tmp_path, model, steps=[rows])
    replay(config)
    assert assert_matches_oracle(config, [rows])[0][0]["train/tokens"] == 499


def test_export_of_a_padded_vocabulary_loads_in_transformers(tiny, tmp_path):
    config = replay_config(tmp_path, tiny("qwen2"), {"parallel.tp": 2, "parallel.pp": 2, "optim.lr": 0})
    replay(config, 4)
    exported, ids = oracle.load_hf(tmp_path / "run/hf"), torch.arange(VOCABULARY)[None]
    assert exported.lm_head.weight.shape == exported.model.embed_tokens.weight.shape == (VOCABULARY, 32)
    assert torch.equal(exported(ids).logits, oracle.load_hf(tiny("qwen2"))(ids).logits)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_at_learning_rate_zero_changes_no_weight(dtype, tiny, tmp_path):
    """Master and offloaded copies must be made after the weights are loaded."""
    model = tiny("qwen3", dtype=torch.bfloat16)
    replay(replay_config(tmp_path, model, OFFLOAD | {"optim.lr": 0, "model.dtype": dtype}), 2)
    before = {name: tensor.to(getattr(torch, dtype)) for name, tensor in oracle.read_tensors(model).items()}
    torch.testing.assert_close(oracle.read_tensors(tmp_path / "run/hf"), before, rtol=0, atol=0)
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["train/grad_norm"] > 0


def test_bfloat16_follows_float32(tiny, tmp_path):
    """GPUs train in bfloat16, which has 8 bits of precision, so the gradient may be off by a few percent."""
    settings = {"model.dtype": "bfloat16", "train.minibatch_rows": "null", "parallel.tp": 2}
    config = replay_config(tmp_path, tiny("qwen3", dtype=torch.bfloat16), settings, STEPS[:1])
    replay(config, 2)
    expected = oracle.train(config, STEPS[:1]).moments
    ours = oracle.saved_moments(Path(config.run.dir) / "checkpoints/step-000001")
    ours, expected = (torch.cat([side[name].flatten() for name in expected]) for side in (ours, expected))
    assert (ours - expected).norm() < 0.05 * expected.norm()
