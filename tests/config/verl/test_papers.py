"""The settings of published scripts, stated in verl's keys, translate to the values of our recipes."""

import pytest

from megarl import load_config
from megarl.config.schema import Config
from megarl.config.show import differences, public_tree
from tests.config.verl.commands import assert_sets, translated

# Where the recipes choose their own layout and folder, and the scripts name their own copy of the reward.
OWN_CHOICES = {"parallel.tp", "run.dir", "cluster.gpus_per_node"}
OWN_REWARD = {"reward.path", "reward.special_tokens"}

ACPO = """
    algorithm.adv_estimator=grpo @model.path=Qwen/Qwen2.5-7B data.train_files=/d/train.parquet
    data.val_files=[/d/test1.parquet,/d/test2.parquet,/d/test_amc.parquet,/d/test_minerva.parquet,/d/test_aime2025.parquet]
    data.apply_chat_template=False data.max_prompt_length=1024 data.filter_overlong_prompts=True
    data.max_response_length=3072 @rollout.n=10 @rollout.name=vllm @rollout.tensor_model_parallel_size=1
    @rollout.val_kwargs.n=8 @rollout.val_kwargs.do_sample=True @rollout.val_kwargs.temperature=1
    @actor.optim.lr=1e-6 @actor.ppo_micro_batch_size_per_gpu=8 @actor.loss_agg_mode=seq-mean-token-mean
    @actor.entropy_coeff=0.0 @actor.use_kl_loss=False @actor.kl_loss_coef=0.0 algorithm.kl_ctrl.kl_coef=0.0
    @actor.clip_ratio_low=0.2 @actor.clip_ratio_high=0.3 critic.optim.lr=1e-6 trainer.default_hdfs_dir=null
    trainer.total_epochs=15 trainer.save_freq=50 trainer.test_freq=50 trainer.val_before_train=True
    trainer.n_gpus_per_node=4
"""
REGIMES = {
    "near_onpolicy": "data.train_batch_size=128 @actor.ppo_mini_batch_size=64",
    "offpolicy": "data.train_batch_size=256 @actor.ppo_mini_batch_size=16",
}
METHODS = {
    "dapo": "",
    "acpo": """@actor.use_variance_adaptive_clip=True @actor.variance_alpha=3.0 @actor.variance_base_clip=0.2
        @actor.variance_clip_min=0.0 @actor.variance_clip_max=3.0 @actor.variance_num_bins=5""",
    "cispo": "@actor.use_cispo=True @actor.clip_ratio_is_low=1.0 @actor.clip_ratio_is_high=0.45",
    "ar_lopti": """@actor.clip_ratio_high=0.24 algorithm.use_ar_lopti=True algorithm.ar_alpha=0.3 algorithm.ar_tau=0.7
        algorithm.ar_neg_adv_weight=1.0 algorithm.use_lopti=True algorithm.lopti_prob_threshold=0.5""",
    "entropy_top": "@actor.use_entropy_top_k=True @actor.use_entropy_bottom_k=False @actor.entropy_k_ratio=0.2",
    "entropy_bottom": "@actor.use_entropy_top_k=False @actor.use_entropy_bottom_k=True @actor.entropy_k_ratio=0.8",
}
RISE = """
    data.train_files=/d/train.parquet data.val_files=/d/test.parquet data.train_batch_size=1024 @rollout.n=8
    +trainer.online_critique=True +data.critique_batch_size=128 @actor.optim.lr=5e-7 critic.optim.lr=9e-6
    @actor.use_dynamic_bsz=True @actor.ppo_max_token_len_per_gpu=24000 @actor.ppo_micro_batch_size_per_gpu=16
    critic.model.path=${@model.path} algorithm.kl_ctrl.kl_coef=0.01 trainer.total_epochs=12 trainer.test_freq=8
    +trainer.val_before_train=False trainer.n_gpus_per_node=8
"""
RISE_3B = f"""{RISE} @model.path=Qwen/Qwen2.5-3B data.max_prompt_length=6000 data.max_response_length=3000
    @actor.ppo_mini_batch_size=128 trainer.save_freq=96 reward_model.reward_func_path=reward_func.py"""
RISE_8B = f"""{RISE} @model.path=Qwen/Qwen3-8B-Base data.max_prompt_length=3072 data.max_response_length=8192
    data.truncation=right data.qwen3_thinking=True @actor.ppo_mini_batch_size=256 trainer.save_freq=8
    custom_reward_function.path=reward_func.py custom_reward_function.name=reward_func"""

QWEN3_8B_MEGATRON = """
    algorithm.adv_estimator=grpo algorithm.use_kl_in_reward=False model_engine=megatron
    data.train_files=['/d/gsm8k/train.parquet','/d/math/train.parquet'] data.train_batch_size=1024
    data.val_files=['/d/gsm8k/test.parquet','/d/math/test.parquet'] data.max_prompt_length=1024
    data.max_response_length=2048 data.filter_overlong_prompts=True data.truncation=error
    @model.path=Qwen/Qwen3-8B @model.use_remove_padding=True @actor.optim.lr=1e-6 @actor.ppo_mini_batch_size=256
    @actor.use_dynamic_bsz=True @actor.ppo_max_token_len_per_gpu=24576 @actor.use_kl_loss=True
    @actor.kl_loss_coef=0.001 @actor.kl_loss_type=low_var_kl @actor.entropy_coeff=0
    @actor.megatron.tensor_model_parallel_size=2 @actor.megatron.pipeline_model_parallel_size=2
    @rollout.name=vllm @rollout.tensor_model_parallel_size=2 @rollout.gpu_memory_utilization=0.6 @rollout.n=5
    @rollout.log_prob_use_dynamic_bsz=True @rollout.log_prob_max_token_len_per_gpu=24576
    @ref.log_prob_use_dynamic_bsz=True @ref.log_prob_max_token_len_per_gpu=24576
    @ref.megatron.tensor_model_parallel_size=2 @ref.megatron.pipeline_model_parallel_size=2
    trainer.balance_batch=True trainer.logger=["console","wandb"] trainer.project_name=maths
    trainer.experiment_name=qwen3 trainer.n_gpus_per_node=8 trainer.nnodes=1 trainer.save_freq=20
    trainer.test_freq=5 trainer.total_epochs=15 ray_kwargs.ray_init.runtime_env.py_executable=null
"""


@pytest.fixture
def changes(monkeypatch):
    """Give the values in which a translated command differs from a recipe, the recipe's first."""
    monkeypatch.setenv("DATA_DIR", "/d")

    def compare(recipe, command, leave_out):
        found = differences(public_tree(load_config(recipe)), translated(command))
        return {key: change for key, change in found.items() if key not in leave_out}

    return compare


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("method", METHODS)
def test_each_script_of_acpo_is_its_recipe(changes, method, regime):
    found = changes(f"{method}_{regime}", f"{ACPO} {REGIMES[regime]} {METHODS[method]}", OWN_CHOICES)
    assert found == {"eval.temperature": (None, 1.0)}  # null is the temperature of training, which is 1.


@pytest.mark.parametrize(
    ("recipe", "command"), [("rise_qwen2_5_3b", RISE_3B), ("rise_qwen3_8b", RISE_8B)], ids=["3b", "8b"]
)
def test_each_script_of_rise_is_its_recipe(changes, recipe, command):
    assert changes(recipe, command, OWN_CHOICES | OWN_REWARD) == {}
    assert_sets(command, {"reward.path": "reward_func.py", "reward.special_tokens": recipe == "rise_qwen2_5_3b"})


def test_the_older_rise_script_can_be_stated_in_todays_keys(changes):
    stated = """algorithm.use_kl_in_reward=True @actor.entropy_coeff=0.001 @actor.clip_ratio_c=inf
        data.filter_overlong_prompts=True critic.ppo_mini_batch_size=16"""
    found = changes("rise_qwen2_5_3b", f"{RISE_3B} {stated}", OWN_CHOICES | OWN_REWARD)
    assert found == {"critic.loss_scale": (0.5, 1.0)}  # No key states it, only the release.
    assert_sets(f"{RISE_3B} {stated}", {"critic.loss_scale": 0.5, "critic.minibatch_rows": 128}, "0.9")


def test_zero_rl_is_rise_without_critiques():
    assert_sets(f"{RISE_8B} trainer.online_critique=False", {"algorithm.name": "rise", "rise.critique": False})


def test_verls_own_example_translates():
    assert len(QWEN3_8B_MEGATRON.split()) == 42
    found = differences(public_tree(Config()), translated(QWEN3_8B_MEGATRON))
    assert {key: new for key, (_, new) in found.items()} == {
        "model.path": "Qwen/Qwen3-8B",
        "data.train": ["/d/gsm8k/train.parquet", "/d/math/train.parquet"],
        "data.eval": ["/d/gsm8k/test.parquet", "/d/math/test.parquet"],
        "data.max_prompt_tokens": 1024,
        "data.drop_last": True,
        "algorithm.dual_clip": 3.0,
        "algorithm.aggregation": "token-mean",
        "algorithm.kl_coef": 0.001,
        "rollout.prompts": 1024,
        "rollout.samples": 5,
        "rollout.max_new_tokens": 2048,
        "rollout.tp": 2,
        "reward.reasoning_markers": "none",
        "train.minibatch_rows": 1280,
        "train.max_tokens": 24576,
        "parallel.tp": 2,
        "parallel.pp": 2,
        "cluster.gpus_per_node": 8,
        "eval.every": 5,
        "eval.temperature": 0.0,
        "tracking.loggers": ["console", "wandb"],
        "tracking.project": "maths",
        "tracking.name": "qwen3",
        "run.dir": "checkpoints/maths/qwen3",
        "run.epochs": 15,
        "run.save_every": 20,
    }
