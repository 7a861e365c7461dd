"""Each method's whole update equals a plain transformers implementation, on every layout."""

import numpy as np
import pytest

from megarl import load_config
from megarl.algorithms.methods import make_estimator
from megarl.config.schema import AlgorithmConfig
from megarl.core.errors import UserError
from tests.support.commands import NOISY_REWARD, ROOT, megarl, write_live_config
from tests.support.equality import SETTINGS, STEPS, assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl

# A random model's probabilities are all near 1/261, so it takes narrow bins and a low threshold to tell them apart.
ACPO = {"algorithm.name": "acpo", "algorithm.acpo_bins": 150, "algorithm.acpo_scope": 3}
ACPO |= {"algorithm.acpo_alpha": 0.5, "algorithm.acpo_base": 0.02}
PPO = {"algorithm.name": "ppo", "algorithm.kl_reward": 0.2, "algorithm.gamma": 0.97, "algorithm.lam": 0.9}
PPO |= {"critic.lr": 2e-3, "critic.minibatch_rows": 5, "critic.clip": 0.05, "algorithm.entropy_coef": 0.01}
LAYOUTS = {
    "one": (1, {}),
    "small-budget": (1, {"train.max_tokens": 24}),
    "dp2": (2, {"train.max_tokens": 60}),
    "tp2": (2, {"parallel.tp": 2}),
    "pp2": (2, {"parallel.pp": 2, "train.max_tokens": 24}),
    "cp2": (2, {"parallel.cp": 2}),
    "tp2-sp-dp2": (4, {"parallel.tp": 2, "parallel.sequence_parallel": True}),
}


@pytest.mark.parametrize("layout", [*list(LAYOUTS)[:-1], pytest.param("tp2-sp-dp2", marks=pytest.mark.full)])
@pytest.mark.parametrize("method", [ACPO, PPO], ids=["acpo", "ppo"])
def test_acpo_and_ppo_equal_the_oracle_on_every_layout(method, layout, tiny, tmp_path):
    ranks, settings = LAYOUTS[layout]
    config = replay_config(tmp_path, tiny(), method | settings)
    replay(config, ranks)
    (line, _), expected = assert_matches_oracle(config)
    assert expected.clipped > 0
    if method is PPO:
        assert line["critic/vf_clipfrac"] > 0
    else:
        assert line["train/bin0/count"] and line["train/bin1/count"] and line["train/bin0/width"] > 0.02
        assert ("train/extra_passes" in line) == (settings.get("train.max_tokens") == 24) or layout == "dp2"


@pytest.mark.parametrize(
    "settings",
    [
        ACPO | {"algorithm.acpo_scope": "minibatch"},
        {"algorithm.name": "dapo"},
        {"algorithm.name": "cispo", "algorithm.cispo_high": 0.1},
        {"algorithm.name": "ar_lopti", "algorithm.lopti_threshold": 0.004, "algorithm.ar_alpha": 30},
        {"algorithm.name": "entropy_top", "algorithm.entropy_coef": 0.01},
        {"algorithm.name": "entropy_bottom", "algorithm.aggregation": "token-mean"},
        PPO | {"algorithm.kl_reward": 0, "algorithm.kl_coef": 0.1},
    ],
    ids=lambda settings: settings["algorithm.name"],
)
def test_the_other_methods_equal_the_oracle(settings, tiny, tmp_path):
    config = replay_config(tmp_path, tiny("qwen2"), settings | {"train.max_tokens": 40})
    replay(config, 2)
    lines, _ = assert_matches_oracle(config)
    assert lines[0]["train/updates"] == (6 if settings["algorithm.name"] == "ar_lopti" else 3)


@pytest.mark.full
def test_rise_trains_its_own_solutions_and_ratings_as_the_oracle_does_on_every_layout(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny(), NOISY_REWARD.replace("% 5 / 4", "% 2"))
    settings = SETTINGS | PPO | {"algorithm.name": "rise", "run.steps": 2}
    settings |= {"rise.critiques": 2, "rise.template": "{question}|{solution}"}
    overrides = [f"{key}={value}" for key, value in settings.items()]
    megarl("train", conf, *overrides)
    steps = [read_jsonl(path) for path in sorted(tmp_path.glob("run/rollouts/*"))]
    assert [[row["kind"] for row in rows] for rows in steps] == [[""] * 12 + ["critique"] * 8] * 2
    assert_matches_oracle(load_config(conf, overrides), steps)
    for name, (ranks, layout) in LAYOUTS.items():
        replay(config := replay_config(tmp_path / name, tiny(), settings | layout, steps), ranks)
        assert_matches_oracle(config, steps)


def test_a_critic_resumes_on_another_layout(tiny, tmp_path):
    replay(replay_config(tmp_path, tiny("qwen3"), PPO | {"run.steps": 1, "parallel.tp": 2}), 2)
    replay(config := replay_config(tmp_path, tiny("qwen3"), PPO | {"parallel.pp": 2}), 2)
    assert_matches_oracle(config)


def test_a_run_without_a_critic_cannot_resume_with_one(tiny, tmp_path):
    replay(replay_config(tmp_path, tiny(), {"run.steps": 1}))
    with pytest.raises(UserError, match="needs a critic"):
        replay(replay_config(tmp_path, tiny(), PPO))


def test_the_example_plug_ins_train(tiny, tmp_path):
    """On-policy, REINFORCE has the clipped loss's gradient."""
    norms = []
    for objective in ("clipped", f"{ROOT}/examples/objective_plugin.py:Reinforce"):
        settings = {"algorithm.objective": objective, "algorithm.advantage": "examples.advantage_plugin:leave_one_out"}
        folder = tmp_path / str(len(norms))
        replay(replay_config(folder, tiny(), settings | {"train.minibatch_rows": "null"}, STEPS[:1]))
        (line,) = read_jsonl(folder / "run/metrics.jsonl")
        norms.append(line["train/grad_norm"])
    assert norms[0] == pytest.approx(norms[1]) and 0 < line["train/probability"] < 0.1


@pytest.mark.parametrize(
    ("settings", "first"),
    [
        ({"std": "sample"}, 1.5),
        ({"std": "population"}, 3**0.5),
        ({"std": "none"}, 0.75),
        ({"advantage": "examples.advantage_plugin:leave_one_out"}, 1),
    ],
)
def test_one_right_answer_among_four_has_a_bounded_advantage(settings, first):
    config = AlgorithmConfig(**settings)
    advantages = make_estimator(config)(np.array([1.0, 0, 0, 0, 5]), np.array([0, 0, 0, 0, 1]), config)
    assert advantages == pytest.approx([first, *[-first / 3] * 3, 0], rel=1e-5)


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("algorithm.objective", "def mine(): ...", "subclass of megarl.Objective"),
        ("algorithm.objective", "def mien(): ...", "Did you mean mien"),
        ("algorithm.advantage", "def mine(rewards, groups, config): return rewards[1:]", "one finite number"),
    ],
)
def test_a_plug_in_that_breaks_its_contract_is_refused(key, source, message, tiny, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        replay(replay_config(tmp_path, tiny(), {key: f"{tmp_path}/mine.py:mine"}))
