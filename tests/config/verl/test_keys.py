"""What each of verl's keys becomes."""

import re
from pathlib import Path

import pyarrow
import pytest
import torch
from pyarrow import parquet

from megarl import LossInputs, UserError
from megarl.algorithms.objectives.cispo import Cispo
from megarl.config.values import SETTINGS
from megarl.config.verl.keys import KEYS, OTHER_NAMES, current_name
from megarl.config.verl.other_keys import is_harmless, unsupported
from megarl.config.verl.translate import translate
from tests.config.verl.commands import GRPO, assert_sets, problems, translated, words

COMMON_KEYS = Path(__file__).with_name("common_keys.txt").read_text().splitlines()[1:]
PPO = "@model.path=m data.train_files=t.parquet @rollout.n=4"
OVERLONG = """reward.reward_manager.name=dapo +reward.reward_kwargs.overlong_buffer_cfg.enable=True
    +reward.reward_kwargs.overlong_buffer_cfg.len=100 +reward.reward_kwargs.max_resp_len=512"""
SAMPLED = "@rollout.val_kwargs.do_sample=True @rollout.val_kwargs.temperature=0.6"
CORRECTION = "algorithm.rollout_correction"


def warnings(command):
    return " ".join(translate(words(command)).warnings)


def neutral_value(key):
    """Return a value of a key with which the run is one that megarl can do."""
    if feature := unsupported(key):
        return feature.off[0] if feature.off else "null"
    default = KEYS[current_name(key)].default if current_name(key) in KEYS else 1
    return "null" if default is None else str(default).replace(" ", "")


def test_every_common_key_is_accepted_and_named_in_the_config():
    assert len(COMMON_KEYS) == 191
    command = [f"{key}={neutral_value(key)}" for key in COMMON_KEYS]
    text = translate(command, "0.9").yaml
    unnamed = [key for key in COMMON_KEYS if key.removeprefix("actor_rollout_ref.") not in text]
    assert unnamed == []


def test_no_translated_key_hides_a_missing_feature_and_the_table_names_real_settings():
    assert [key for key in KEYS if unsupported(key) and "enable_thinking" not in key] == []
    named = {name for entry in KEYS.values() for name in re.findall(r"`([a-z0-9]+\.[a-z_0-9]+)[`=]", entry.becomes)}
    assert named - SETTINGS.keys() - KEYS.keys() == set()
    known = [*KEYS, "reward.reward_manager.module.name"]
    assert all(unsupported(name) or any(key.startswith(name) for key in known) for name in OTHER_NAMES.values())
    assert not is_harmless("actor_rollout_ref.actor.megatron.override_transformer_config.hidden_dropout")


def test_a_script_that_says_little_gets_verls_defaults():
    expected = {"algorithm.name": "ppo", "algorithm.aggregation": "token-mean", "algorithm.dual_clip": 3.0}
    expected |= {"rollout.prompts": 1024, "rollout.samples": 1, "train.minibatch_rows": 256, "critic.lr": 1e-5}
    expected |= {"data.max_prompt_tokens": 512, "data.overlong": "error", "data.drop_last": True, "run.epochs": 30}
    expected |= {"eval.temperature": 0.0, "algorithm.kl_reward": 0.0, "tracking.loggers": ["console"]}
    assert_sets("@model.path=m data.train_files=t.parquet", expected)


TRANSLATED = {
    "@actor.ppo_mini_batch_size=16 @actor.ppo_epochs=2": {"train.minibatch_rows": 64, "train.passes": 2},
    "@actor.kl_loss_coef=0.1 algorithm.kl_ctrl.kl_coef=0.1": {"algorithm.kl_coef": 0, "algorithm.kl_reward": 0},
    "@actor.use_kl_loss=True +@ref.model.path=r": {"algorithm.kl_coef": 0.001, "reference.path": "r"},
    "@actor.use_kl_loss=True @actor.kl_loss_type=k3+": {"algorithm.kl_estimator": "k2"},
    "@actor.clip_ratio=0.3": {"algorithm.clip_low": 0.2, "algorithm.clip_high": 0.2},
    "@actor.clip_ratio=0.3 @actor.clip_ratio_low=null": {"algorithm.clip_low": 0.3, "algorithm.clip_high": 0.2},
    "@actor.clip_ratio_high=0.28 @actor.clip_ratio_c=10": {"algorithm.clip_high": 0.28, "algorithm.dual_clip": 10},
    "algorithm.norm_adv_by_std_in_grpo=False": {"algorithm.std": "none"},
    "@actor.loss_agg_mode=seq-mean-token-sum-norm @actor.loss_scale_factor=99": {"algorithm.horizon": 99},
    "algorithm.adv_estimator=rloo": {"algorithm.advantage": "rloo", "algorithm.aggregation": "token-mean"},
    "@actor.policy_loss.loss_mode=gspo": {
        "algorithm.objective": "gspo", "algorithm.clip_high": 0.2, "algorithm.dual_clip": None,
        "algorithm.aggregation": "token-mean",
    },
    "@actor.policy_loss.loss_mode=sapo @actor.tau_neg=2": {
        "algorithm.sapo_tau_negative": 2, "algorithm.aggregation": "seq-mean-token-mean",
    },
    "@actor.policy_loss.loss_mode=dppo_kl @actor.clip_ratio_c=10000": {"algorithm.dppo_divergence": "kl"},
    "@actor.use_variance_adaptive_clip=True @actor.ppo_micro_batch_size_per_gpu=4": {
        "algorithm.acpo_alpha": 1, "algorithm.acpo_min": 0.05, "algorithm.acpo_max": 0.5, "algorithm.acpo_scope": 4,
    },
    f"{CORRECTION}.rollout_is=sequence {CORRECTION}.rollout_is_threshold=3": {
        "correction": "sequence_truncate", "algorithm.correction_cap": 3,
    },
    f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.25_4.0": {
        "correction": "token_mask", "algorithm.correction_cap": 4,
    },
    f"{CORRECTION}.bypass_mode=True": {"algorithm.old_logprobs": "sampler", "correction": "none"},
    "@rollout.quantization=fp8": {"fp8.rollout": True, "correction": "none"},
    "algorithm.filter_groups.enable=True trainer.total_training_steps=9": {
        "rollout.dynamic_rounds": 100, "run.steps": 9, "run.epochs": None,
    },
    "@actor.optim.lr_warmup_steps_ratio=0.25 trainer.total_training_steps=10": {"optim.warmup_steps": 2},
    "@actor.optim.warmup_style=cosine @actor.optim.min_lr_ratio=0.5 trainer.total_training_steps=10": {
        "optim.schedule": "cosine", "optim.min_lr": 5e-7, "optim.decay_steps": 10, "run.epochs": 30,
    },
    "@actor.optim.betas=[0.8,0.95] @actor.grad_clip=0.5": {"optim.beta2": 0.95, "optim.clip_grad": 0.5},
    "data.truncation=left": {"data.overlong": "cut_left"},
    "data.truncation=middle data.filter_overlong_prompts=True": {"data.overlong": "drop"},
    "+data.apply_chat_template_kwargs.enable_thinking=False": {"data.qwen3_thinking": False},
    "@rollout.top_k=-1 @rollout.response_length=64": {"rollout.top_k": None, "rollout.max_new_tokens": 64},
    f"{SAMPLED} @rollout.top_p=0.9 @rollout.val_kwargs.top_p=0.9": {"eval.temperature": 0.6, "rollout.top_p": 0.9},
    f"{SAMPLED} @rollout.top_k=20 @rollout.val_kwargs.top_p=0.7": {"eval.top_p": 0.7, "eval.top_k": 0},
    "@rollout.val_kwargs.do_sample=True @rollout.val_kwargs.top_p=0.7": {"eval.temperature": 0},
    "data.val_files=v.parquet trainer.test_freq=-1 trainer.save_freq=-1": {"eval.every": None, "run.save_every": None},
    "@model.lora_rank=8": {"lora.rank": 8, "lora.alpha": 16, "lora.targets": "all"},
    "@model.lora.rank=8 @model.lora.target_modules=[linear_fc1]": {
        "lora.alpha": 32, "lora.targets": ["gate_proj", "up_proj"],
    },
    "@model.lora.rank=8 @model.lora_rank=4": {"lora.rank": 4, "lora.alpha": 16},
    "model_engine=megatron @model.lora.rank=8 @model.lora_rank=4": {"lora.rank": 8, "lora.alpha": 32},
    "data.gen_batch_size=64": {"rollout.prompts": 1024},
    "data.gen_batch_size=512 trainer.use_v1=False": {"rollout.prompts": 512},
    "+data.gen_batch_size=512 @actor.use_cispo=True": {"rollout.prompts": 512},
    "algorithm.adv_estimator=gae critic.model.lora_alpha=8 critic.optim.main_grads_dtype=fp32": {"lora.rank": None},
    "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs={limit:null,tag:'1e3'}": {
        "reward.kwargs": {"limit": None, "tag": "1e3"},
    },
    "trainer.experiment_name='5e-7'": {"tracking.name": "5e-7"},
    "@rollout.enable_rollout_routing_replay=True": {"train.routing_replay": False},
    "@actor.router_replay.mode=R3 @rollout.enable_rollout_routing_replay=True": {"train.routing_replay": True},
    "@rollout.tensor_model_parallel_size=2 @rollout.data_parallel_size=4 @rollout.expert_parallel_size=8": {
        "rollout.tp": 8, "rollout.attention_dp": 4, "rollout.ep": 8,
    },
    "@actor.fsdp_config.ulysses_sequence_parallel_size=2": {"parallel.cp": 2, "train.recompute": "full"},
    "@actor.strategy=megatron @actor.megatron.expert_model_parallel_size=4": {
        "parallel.ep": 4, "train.recompute": "none",
    },
    "@actor.grad_clip=0.5 @actor.optim.clip_grad=1": {"optim.clip_grad": 0.5},
    "reward.custom_reward_function.path=pkg://my.rewards": {
        "reward.path": "my.rewards", "reward.function": "compute_score",
    },
    OVERLONG: {"reward.overlong_buffer": 100, "reward.overlong_penalty": 1},
    f"{OVERLONG} reward.reward_manager.name=naive": {"reward.overlong_buffer": None},
    "trainer.logger=[console,mlflow]": {"tracking.loggers": ["console"]},
    "critic.optim.weight_decay=5 critic.shuffle=True trainer.critic_warmup=5": {"algorithm.has_critic": False},
}  # fmt: skip


@pytest.mark.parametrize("overrides", TRANSLATED, ids=lambda text: text.split()[0])
def test_a_setting_is_translated(overrides):
    assert_sets(f"{GRPO} {overrides}", TRANSLATED[overrides])


def test_the_release_decides_what_the_same_keys_mean():
    command = f"{PPO} @actor.clip_ratio=0.3 critic.ppo_mini_batch_size=8 @rollout.val_kwargs.temperature=1"
    keys = ("algorithm.clip_high", "critic.minibatch_rows", "critic.loss_scale", "algorithm.kl_reward")
    for version, values in {"0.2": (0.3, 8, 0.5, 0.001), "0.4.0": (0.2, 32, 1, 0), "v0.9.1": (0.2, 32, 0.5, 0)}.items():
        assert_sets(command, dict(zip(keys, values, strict=True)) | {"eval.temperature": "9" in version}, version)
    assert_sets(f"{PPO} @actor.use_kl_loss=True", {"algorithm.kl_reward": 0, "algorithm.kl_coef": 0.001}, "0.2")
    with pytest.raises(UserError, match=r"one of 0\.2, 0\.4, 0\.9"):
        translate(words(PPO), "0.6")


def test_verls_cispo_masks_no_token():
    config = translated(f"{GRPO} @actor.policy_loss.loss_mode=cispo @actor.clip_ratio_high=0.5").algorithm
    log_ratio = torch.linspace(-25, 25, 101).expand(2, -1)
    logprobs = log_ratio.clone().requires_grad_()
    advantages = torch.tensor([[1.0], [-1.0]]).expand(-1, 101)
    mask = torch.ones(2, 101, dtype=torch.bool)
    inputs = LossInputs(
        logprobs=logprobs, old_logprobs=torch.zeros(2, 101), advantages=advantages, mask=mask, entropy=None
    )
    Cispo(config).token_loss(inputs).loss.sum().backward()
    torch.testing.assert_close(logprobs.grad, -advantages * log_ratio.exp().clamp(0.8, 1.5))


REFUSED = [
    "algorithm.adv_estimator=remax",
    "@rollout.n=1",
    "algorithm.use_kl_in_reward=True",
    "@actor.policy_loss.loss_mode=clip_cov",
    "@actor.policy_loss.loss_mode=dppo_tv @actor.clip_ratio_c=20",
    "@actor.loss_agg_mode=token-sum",
    "@actor.use_cispo=True @actor.use_entropy_top_k=True",
    "algorithm.use_ar_lopti=True algorithm.use_lopti=False",
    "@actor.use_variance_adaptive_clip=True @actor.use_dynamic_bsz=True",
    f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.5_5.0",
    f"{CORRECTION}.rollout_rs=token_k1",
    "algorithm.filter_groups.enable=True",
    "@actor.optim.lr_warmup_steps_ratio=0.1",
    "@actor.shuffle=True",
    "@actor.megatron.dtype=float16",
    "+@actor.fsdp_config.mixed_precision.param_dtype=fp16",
    "@rollout.n=0",
    "@actor.clip_ratio_c=1.0",
    "+@actor.megatron.override_transformer_config.moe_aux_loss_coeff=0.01",
    "@actor.megatron.router_replay.mode=R2",
    "@rollout.multi_turn.enable=True",
    "@rollout.max_model_len=1000",
    "data.image_key=images",
    "data.truncation=middle",
    "reward_model.enable=True",
    "reward_model.reward_manager=batch",
    f"{OVERLONG} reward.reward_kwargs.max_resp_len=400",
    "trainer.resume_mode=resume_path",
    "algorithm.adv_estimator=gae trainer.critic_warmup=10",
    "algorithm.adv_estimator=gae critic.model.path=another",
    "algorithm.adv_estimator=gae @actor.loss_agg_mode=seq-mean-token-mean",
    "algorithm.adv_estimator=gae algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive",
]


@pytest.mark.parametrize("overrides", REFUSED, ids=lambda text: text.split()[-1])
def test_a_setting_without_an_equivalent_is_refused_by_name(overrides):
    (problem,) = problems(f"{GRPO} {overrides}")
    assert problem.lower().startswith(words(overrides)[-1].lstrip("+").lower())


def test_the_critics_optimizer_does_not_follow_the_actors_in_verl():
    (problem,) = problems(f"{PPO} @actor.optim.weight_decay=0.1")
    assert problem.startswith("critic.optim.weight_decay=0.01 (the default of verl 0.9)")
    assert_sets(f"{PPO} @actor.optim.weight_decay=0.1 critic.optim.weight_decay=0.1", {"optim.weight_decay": 0.1})


def test_two_names_of_one_key_must_agree():
    assert "contradicts" in problems(f"{GRPO} @actor.grad_clip=0.5 @actor.optim.clip_grad=2")[0]


def test_all_problems_are_listed_at_once():
    found = problems(f"{GRPO} @actor.optim.lr=fast stray @actor.shuffle=True data.train_bach_size=8 optim.lr=1")
    causes = ["must be a number", "not an override", "shuffle", "nearest is data.train_batch_size", "megarl's own key"]
    assert len(found) == 5 and all(any(cause in problem for problem in found) for cause in causes)


def test_a_value_that_megarl_refuses_is_listed_with_the_others_under_verls_key():
    temperature, shuffle = problems(f"{GRPO} @rollout.temperature=0 @actor.shuffle=True")
    assert temperature.startswith(
        "actor_rollout_ref.rollout.temperature=0.0: megarl's rollout.temperature must be above"
    )
    assert "shuffle" in shuffle


def test_a_key_that_verl_ignores_gets_a_warning():
    assert "clip_ratio=0.3 has no effect" in warnings(f"{GRPO} @actor.clip_ratio=0.3")
    assert "use_kl_in_reward is off" in warnings(f"{PPO} algorithm.kl_ctrl.kl_coef=0.01")
    assert "reads only actor_rollout_ref.model.lora_rank" in warnings(f"{GRPO} @model.lora.rank=8")
    assert "is not R3" in warnings(f"{GRPO} @rollout.enable_rollout_routing_replay=True")
    assert "no effect" not in warnings(GRPO)


def test_the_reward_follows_the_data_source(tmp_path):
    def on(*sources):
        parquet.write_table(pyarrow.table({"data_source": sources}), tmp_path / "train.parquet")
        return f"{GRPO} data.train_files={tmp_path}/train.parquet"

    assert_sets(f"{on('openai/gsm8k')} {OVERLONG}", {"reward.name": "math", "reward.overlong_penalty": 1})
    assert_sets(f"{on('openai/gsm8k')} data.image_key=images", {"reward.name": "math"})
    assert_sets(on("searchR1_nq"), {"reward.name": "exact_match"})
    assert_sets(f"{on('math_dapo')} {OVERLONG}", {"reward.name": "math", "reward.overlong_penalty": 0.5})
    assert "as -1" in problems(f"{on('math_dapo')} algorithm.norm_adv_by_std_in_grpo=False")[0]
    assert "taco" in problems(on("taco", "openai/gsm8k"))[0]
    assert_sets(f"{on('taco')} custom_reward_function.path=r.py", {"reward.path": "r.py"})
    assert "none could be read" in warnings(GRPO)
