"""The papers' recipes hold their published values and run."""

from operator import attrgetter

import pytest
import yaml

from megarl import load_config
from tests.support.commands import NOISY_REWARD, ROOT, megarl, script, write_live_config
from tests.support.equality import STEPS
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl, write_rollouts

ACPO_COMMON = {
    "model.path": "Qwen/Qwen2.5-7B", "optim.lr": 1e-6, "rollout.samples": 10, "data.max_prompt_tokens": 1024,
    "data.overlong": "drop", "data.drop_last": True, "rollout.max_new_tokens": 3072, "run.epochs": 15,
    "algorithm.aggregation": "seq-mean-token-mean", "algorithm.advantage": "group", "algorithm.entropy_coef": 0,
    "algorithm.kl_coef": 0, "algorithm.dual_clip": 3, "algorithm.clip_low": 0.2, "algorithm.clip_high": 0.3,
    "run.save_every": 50, "eval.every": 50, "eval.before": True, "eval.samples": 8, "reward.name": "math",
}  # fmt: skip
METHODS = {
    "acpo": {"acpo_alpha": 3, "acpo_base": 0.2, "acpo_min": 0, "acpo_max": 3, "acpo_bins": 5, "acpo_scope": 8},
    "dapo": {"objective": "clipped"},
    "cispo": {"cispo_low": 1, "cispo_high": 0.45},
    "ar_lopti": {"clip_high": 0.24, "ar_alpha": 0.3, "ar_tau": 0.7, "ar_negative_weight": 1, "lopti_threshold": 0.5},
    "entropy_top": {"entropy_ratio": 0.2},
    "entropy_bottom": {"entropy_ratio": 0.8},
}
RISE_COMMON = {
    "rollout.prompts": 1024, "rise.critiques": 128, "rollout.samples": 8, "optim.lr": 5e-7, "critic.lr": 9e-6,
    "algorithm.clip_low": 0.2, "algorithm.clip_high": 0.2, "algorithm.aggregation": "token-mean",
    "algorithm.advantage": "gae", "algorithm.gamma": 1, "algorithm.lam": 1, "train.max_tokens": 24000,
    "run.epochs": 12, "data.drop_last": True, "eval.before": False, "eval.every": 8, "eval.temperature": 0,
    "reward.name": "rise", "rollout.environment": "rise", "critic.clip": 0.5,
}  # fmt: skip
PUBLISHED = {
    f"{method}_{regime}": ACPO_COMMON
    | {"algorithm.objective": method, "rollout.prompts": prompts, "train.minibatch_rows": rows}
    | {f"algorithm.{key}": value for key, value in own.items()}
    for method, own in METHODS.items()
    for regime, prompts, rows in (("near_onpolicy", 128, 640), ("offpolicy", 256, 160))
} | {
    "rise_qwen2_5_3b": RISE_COMMON | {
        "model.path": "Qwen/Qwen2.5-3B", "data.max_prompt_tokens": 6000, "data.overlong": "drop",
        "rollout.max_new_tokens": 3000, "train.minibatch_rows": 1024, "critic.minibatch_rows": 128,
        "algorithm.kl_reward": 0.01, "algorithm.entropy_coef": 0.001, "algorithm.dual_clip": None,
        "critic.loss_scale": 0.5, "run.save_every": 96,
    },
    "rise_qwen3_8b": RISE_COMMON | {
        "model.path": "Qwen/Qwen3-8B-Base", "data.max_prompt_tokens": 3072, "data.overlong": "cut_right",
        "rollout.max_new_tokens": 8192, "train.minibatch_rows": 2048, "critic.minibatch_rows": None,
        "algorithm.kl_reward": 0, "algorithm.entropy_coef": 0, "algorithm.dual_clip": 3,
        "critic.loss_scale": 1, "run.save_every": 8,
    },
}  # fmt: skip
FP8 = sorted(path.stem for path in ROOT.glob("conf/*_fp8.yaml"))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_values(name):
    config = load_config(ROOT / f"conf/{name}.yaml")
    assert {key: attrgetter(key)(config) for key in PUBLISHED[name]} == PUBLISHED[name]


def family_of(name):
    families = {"35b": "qwen3_5_moe", "27b": "qwen3_5", "glm": "glm4_moe_lite", "grpo_qwen3": "qwen3_moe"}
    return next((family for word, family in families.items() if f"_{word}_" in f"_{name}_"), "llama")


def shrink(name, tiny):
    """FP8 needs a GPU, so those recipes run without it."""
    shrunk = [f"model.path={tiny(family_of(name))}"]
    shrunk += ["data.max_prompt_tokens=null", "parallel.cp=1", "rollout.ep=1", "rollout.attention_dp=1"]
    shrunk += ["parallel.tp=1", "parallel.pp=1", "parallel.ep=1", "rollout.tp=1", "cluster.nodes=1", "run.epochs=null"]
    return [*shrunk, "cluster.gpus_per_node=0", "checkpoint.final=false", "fp8.recipe=null", "fp8.rollout=false"]


@pytest.mark.parametrize(
    "name",
    [*PUBLISHED, *FP8, "grpo_qwen3_30b_a3b", "grpo_qwen3_235b_a22b_async", "acpo_cpu", "rise_cpu", "rise_checks_cpu"],
)
def test_each_recipe_trains_a_tiny_model_on_saved_rollouts(name, tiny, tmp_path):
    rows = [row | {"logprobs": [-5.5] * len(row["output_ids"])} for row in STEPS[0]]
    shrunk = [*shrink(name, tiny), f"rollout.replay={write_rollouts(tmp_path / 'saved', [rows])}", "data.eval=null"]
    shrunk += ["run.steps=1", "checkpoint.best_metric=null", f"run.dir={tmp_path}/run"]
    replay(load_config(ROOT / f"conf/{name}.yaml", shrunk))
    (line,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert line["train/grad_norm"] > 0 and ("critic/loss" in line) == name.startswith("rise_qwen")


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "acpo_offpolicy",
        "rise_qwen2_5_3b",
        "grpo_qwen3_30b_a3b",
        "acpo_qwen3_5_27b",
        "grpo_qwen3_5_35b_a3b",
        "grpo_glm_4_7_flash",
    ],
)
def test_a_recipe_of_each_base_samples_and_trains(name, tiny, tmp_path):
    write_live_config(tmp_path, tiny(), NOISY_REWARD.replace("% 5 / 4", "% 2"))
    shrunk = [*shrink(name, tiny), f"data.train={tmp_path}/train.jsonl", f"data.eval={tmp_path}/train.jsonl"]
    shrunk += ["rollout.prompts=2", "rollout.max_new_tokens=6", "rise.critiques=2", "train.minibatch_rows=8"]
    shrunk += [f"reward.path={tmp_path}/reward.py", "reward.workers=1", "eval.max_problems=2", "run.steps=2"]
    megarl("train", name, *shrunk, "rise.template={question}|{solution}", f"run.dir={tmp_path}/run")
    *_, first, last = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert all(line["train/grad_norm"] > 0 and line["rollout/logprob_gap"] < 1e-3 for line in (first, last))
    assert "eval/accuracy" in last and ("critique/accuracy" in last) == name.startswith("rise")
    assert ("train/route_mismatch" in last) == name.startswith("grpo")


def test_the_script_honours_the_papers_variables_and_then_its_arguments():
    variables = {"DATA_DIR": "/d", "OUTPUT_ROOT": "/o", "BASE_MODEL": "m", "LOGGER": "['console','wandb']"}
    variables |= {"WANDB_PROJECT": "p", "TRAIN_BATCH_SIZE": "32", "PPO_MINI_BATCH_SIZE": "4", "VARIANCE_ALPHA": "2"}
    arguments = ["acpo_offpolicy", "rollout.prompts=64", "rollout.samples=6", "--dry-run"]
    config = yaml.safe_load(script("torchrun.sh", *arguments, N_GPUS="1", **variables))
    assert (config["data"]["train"], config["run"]["dir"]) == ("/d/train.parquet", "/o/acpo_offpolicy")
    assert (config["model"]["path"], config["algorithm"]["acpo_alpha"]) == ("m", 2)
    assert (config["tracking"]["loggers"], config["tracking"]["project"]) == (["console", "wandb"], "p")
    assert (config["rollout"]["prompts"], config["train"]["minibatch_rows"]) == (64, 24)
