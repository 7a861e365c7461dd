"""The families with linear or latent attention, or DeepSeek's experts, equal transformers on every layout."""

import pytest

from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.trainer.test_equality import SMALL, parallel

FAMILIES = ("qwen3_5", "qwen3_5_moe", "glm4_moe", "glm4_moe_lite", "deepseek_v3")
LAYOUTS = {"dp2": {}, "tp2": {"tp": 2}, "pp2": {"pp": 2}, "cp2": {"cp": 2}, "ep2": {"ep": 2}}
IN_EVERY_RUN = {("qwen3_5", "tp2"), ("qwen3_5_moe", "cp2"), ("deepseek_v3", "tp2"), ("glm4_moe", "pp2")}
RECOMPUTE = {"train.recompute": "full"}
full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "layout", "shares"),
    [
        pytest.param(family, layout, shares, marks=[] if shares and (family, layout) in IN_EVERY_RUN else full)
        for family in FAMILIES
        for layout in LAYOUTS
        for shares in (True, False)
        if (family, layout) != ("qwen3_5", "ep2")
    ],
)
def test_two_ranks_equal_the_oracle(family, layout, shares, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family), parallel(LAYOUTS[layout]) | {"train.share_prefixes": shares})
    replay(config, 2)
    lines, _ = assert_matches_oracle(config)
    assert (
        lines[0][f"parallel/{layout[:2]}"] == 2 and (lines[0]["train/tokens"] < lines[0]["train/row_tokens"]) == shares
    )


@pytest.mark.parametrize(
    ("family", "changes", "ranks", "sizes", "settings"),
    [
        ("qwen3_5_moe", {}, 4, {"tp": 2, "cp": 2, "ep": 4}, RECOMPUTE | {"algorithm.advantage": "gae"}),
        ("qwen3", {"attention_bias": True}, 2, {"tp": 2, "sequence_parallel": True}, {}),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("llama", {"attention_bias": True}, 2, {"tp": 2}, {}),
                ("qwen3_moe", {"attention_bias": True}, 2, {"tp": 2}, {}),
                ("qwen3_5", {}, 4, {"tp": 4, "sequence_parallel": True}, SMALL),  # Two ranks share a key-value head.
                ("qwen3_5", {}, 4, {"pp": 2, "vpp": 2}, SMALL | RECOMPUTE | {"algorithm.kl_coef": 0.3}),
                ("qwen3_5_text", {}, 1, {}, {}),
                ("qwen3_5_moe_text", {}, 1, {}, {}),
                ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}, 2, {"tp": 2}, {}),
                ("deepseek_v3", {"first_k_dense_replace": 0, "v_head_dim": 32}, 2, {"pp": 2}, {}),
                ("deepseek_v3", {"first_k_dense_replace": 4}, 2, {"tp": 2, "sequence_parallel": False}, {}),
                ("glm4_moe_lite", {"n_shared_experts": 2}, 4, {"tp": 2, "cp": 2}, RECOMPUTE),
            ]
        ),
    ],
)
def test_other_configs_and_layouts_equal_the_oracle(family, changes, ranks, sizes, settings, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family, **changes), parallel(sizes) | settings)
    replay(config, ranks)
    assert_matches_oracle(config)
