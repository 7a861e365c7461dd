"""GSPO, SAPO, DPPO, RLOO, SFT, teachers, passes and sampling masks equal the oracle, on two layouts and budgets."""

import numpy as np
import pytest
import torch

from megarl.core.errors import UserError
from megarl.launch.preflight import prepare_job
from tests.support import oracle
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import VOCABULARY, make_tokenizer, read_jsonl, write_tiny_model

# A random model's probabilities are all near 1/261, so they move by very little.
METHODS = {
    "gspo": {"algorithm.name": "gspo"},
    "sapo": {"algorithm.name": "sapo", "algorithm.sapo_tau_negative": 3},
    "dppo": {"algorithm.name": "dppo", "algorithm.clip_low": 3e-4, "algorithm.clip_high": 6e-4},
    "dppo-kl": {"algorithm.name": "dppo", "algorithm.dppo_divergence": "kl"}
    | {"algorithm.clip_low": 1e-4, "algorithm.clip_high": 2e-4},
    "rloo": {"algorithm.name": "rloo", "train.passes": 2},
    "sft": {"algorithm.name": "sft"},
    "distill": {"algorithm.name": "distill", "teacher.path": "qwen3_moe", "teacher.offload": True},
    "grpo-taught": {
        "teacher.path": "qwen3_5",
        "teacher.coef": 0.3,
        "reference.path": "qwen2",
        "algorithm.kl_coef": 0.1,
    },
    "ppo-taught": {"algorithm.name": "ppo", "teacher.path": "deepseek_v3", "train.passes": 2, "critic.lr": 2e-3},
}
LAYOUTS = {
    "dp2-small": {"train.max_tokens": 30},
    "tp2": {"parallel.tp": 2},
    "pp2-small": {"parallel.pp": 2, "train.max_tokens": 30},
    "cp2": {"parallel.cp": 2},
    "dp2": {},
    "tp2-small": {"parallel.tp": 2, "train.max_tokens": 30},
}
CASES = [
    pytest.param(method, layout, marks=() if row % 4 == column else pytest.mark.full)
    for row, method in enumerate(METHODS)
    for column, layout in enumerate(LAYOUTS)
]
PLUG_INS = """
import megarl, numpy as np

@megarl.declare_settings(penalty=0.5, task="a")
def shorter(rewards, groups, config, episodes):
    episodes.log("tokens", episodes.lengths.sum())
    episodes.log("turns", episodes.turns.max())
    episodes.log("of_task", (episodes.tasks == config.kwargs["task"]).sum())
    episodes.log("style", np.nansum(episodes.terms["style"]))
    return rewards - config.kwargs["penalty"] * episodes.lengths

@megarl.declare_settings(scale=2.0)
class Plain(megarl.Objective):
    def token_loss(self, inputs):
        scale = self.config.kwargs["scale"]
        return megarl.TokenLoss(-scale * inputs.advantages * inputs.logprobs, {"scale": scale}, {"batches": 1})
"""


def with_models(settings, tiny):
    return settings | {key: tiny(family) for key, family in settings.items() if key.endswith(".path")}


@pytest.mark.parametrize(("method", "layout"), CASES)
def test_the_method_equals_the_oracle(method, layout, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(), with_models(METHODS[method], tiny) | LAYOUTS[layout])
    replay(config, 2)
    (line, _), _ = assert_matches_oracle(config)
    assert {"train/ppo_kl", "train/approx_kl", "train/clip_fraction", "train/pg_clipfrac"} <= line.keys()
    assert line["train/updates"] == 3 * config.train.passes
    assert method.partition("-")[0] not in ("gspo", "dppo") or 0 < line["train/pg_clipfrac"] < 1
    assert ("train/teacher_kl" in line) == config.teacher.is_set


@pytest.mark.parametrize(
    ("policy", "teacher", "more"),
    [("llama", "qwen3_moe", {}), pytest.param("qwen3_moe", "llama", {"lora.rank": 2}, marks=pytest.mark.full)],
)
def test_either_model_may_spread_experts_and_distillation_needs_no_rewards(policy, teacher, more, tiny, tmp_path):
    steps = [[{key: value for key, value in row.items() if key != "reward"} for row in rows] for rows in STEPS]
    settings = {"algorithm.name": "distill", "teacher.path": tiny(teacher), "parallel.ep": 2} | more
    replay(config := replay_config(tmp_path, tiny(policy), settings, steps), 2)
    assert_matches_oracle(config, steps)


@pytest.mark.parametrize("layout", ["tp2", pytest.param("cp2", marks=pytest.mark.full)])
def test_logprobs_are_normalized_over_the_sampling_mask(layout, tiny, tmp_path):
    """Rows that share their first tokens have different masks there."""
    rng, rows = np.random.default_rng(0), []
    for row in STEPS[0]:
        kept = [
            sorted({token, *rng.integers(VOCABULARY, size=rng.integers(6)).tolist()}) for token in row["output_ids"]
        ]
        mask = [ids + [-1] * (6 - len(ids)) for ids in kept]
        rows.append(row | {"kept": kept, "format_version": 2, "fields": {"sampling_mask": mask} if kept else {}})
    settings = {"train.sampling_mask": True, "algorithm.entropy_coef": 0.01, "rollout.temperature": 0.8}
    replay(config := replay_config(tmp_path, tiny(), settings | LAYOUTS[layout], [rows]), 2)
    assert_matches_oracle(config, [rows])
    with pytest.raises(UserError, match="a row lacks them"):
        replay(replay_config(tmp_path / "without", tiny(), settings))


def test_a_teacher_that_reads_tokens_differently_is_refused(tiny, tmp_path):
    renamed = write_tiny_model(tmp_path / "renamed", "qwen2")
    (tokenizer := make_tokenizer()).add_tokens(["<think>"])
    tokenizer.save_pretrained(renamed)
    for teacher, message in [
        (renamed, "tokenizer is not that of model.path: id 259 is unused in the policy's, and '<think>'"),
        (tiny("qwen2", vocab_size=260), "vocab_size is 260"),
        (tiny("qwen2", max_position_embeddings=64), "context has 64 tokens"),
    ]:
        for key in ("teacher.path", "reference.path"):
            with pytest.raises(UserError, match=f"{key}: .*{message}"):
                prepare_job(replay_config(tmp_path, tiny(), {key: teacher, "algorithm.kl_coef": 0.1}))


def test_plug_ins_see_episodes_declare_settings_and_log_numbers(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_INS)
    labels = [{"format_version": 4, "source": "ab"[row["group"] % 2], "extras": {"style": 0.25}} for row in STEPS[0]]
    rows = [row | (own if row["group"] < 3 else {}) for row, own in zip(STEPS[0], labels, strict=True)]
    settings = {
        "algorithm.advantage": f"{tmp_path}/mine.py:shorter",
        "algorithm.objective": f"{tmp_path}/mine.py:Plain",
    }
    settings |= {"train.minibatch_rows": "null", "algorithm.aggregation": "token-mean"}
    replay(replay_config(tmp_path, tiny(), settings | {"algorithm.kwargs.penalty": 1}, [rows]), 2)
    (line,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    tokens = sum(len(row["output_ids"]) for row in rows)
    logged = {name: line[f"advantage/{name}"] for name in ("tokens", "turns", "of_task", "style")}
    assert logged == {"tokens": tokens, "turns": 3, "of_task": 6, "style": 2.5}
    assert (line["train/scale"], line["train/batches"], line["train/approx_kl"]) == (2, 2, 0)

    model, loss = oracle.load_hf(tiny()), 0
    for row in rows:
        episode = [r for r in rows if r is row or ("episode" in row and r.get("episode") == row["episode"])]
        advantage = row["reward"] - sum(len(r["output_ids"]) for r in episode)
        with torch.no_grad():
            loss -= 2 * advantage * oracle.score(model, row["prompt_ids"], row["output_ids"])[0].sum().item() / tokens
    assert line["train/loss"] == pytest.approx(loss, rel=1e-5)
    for wrong, message in [({"penalti": 1}, "Did you mean penalty"), ({"scale": "two"}, "must be a number")]:
        given = {f"algorithm.kwargs.{name}": value for name, value in wrong.items()}
        with pytest.raises(UserError, match=message):
            prepare_job(replay_config(tmp_path, tiny(), settings | given, [rows]))
