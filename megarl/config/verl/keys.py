"""The keys of verl that are translated, with their defaults in verl 0.9.1 or in the fork that adds them."""

from types import UnionType
from typing import Any, NamedTuple

MODEL = "actor_rollout_ref.model."
ACTOR = "actor_rollout_ref.actor."
OPTIM = f"{ACTOR}optim."
MEGATRON = f"{ACTOR}megatron."
TRANSFORMER = f"{MEGATRON}override_transformer_config."
ROLLOUT = "actor_rollout_ref.rollout."
CORRECTION = "algorithm.rollout_correction."
REWARD_FILE = "reward.custom_reward_function."
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg."


class Key(NamedTuple):
    """One key of verl.

    Attributes:
        kind: The type of its values. It also takes null if that is its default.
        default: Its value where a script does not give one.
        becomes: What it is in megarl, as the manual and the messages say it.
    """

    kind: type | UnionType
    default: Any
    becomes: str


_DATA = {
    "data.train_files": Key(str | list, "~/data/rlhf/gsm8k/train.parquet", "`data.train`"),
    "data.val_files": Key(str | list, None, "`data.eval`"),
    "data.prompt_key": Key(str, "prompt", "`data.prompt_key`"),
    "data.image_key": Key(str, None, "Refused, unless the training files lack that column"),
    "data.train_batch_size": Key(int, 1024, "`rollout.prompts`"),
    "data.gen_batch_size": Key(int, None, "`rollout.prompts`, in 0.4 or with `trainer.use_v1=false`"),
    "data.max_prompt_length": Key(int, 512, "`data.max_prompt_tokens`"),
    "data.max_response_length": Key(int, 512, "`rollout.max_new_tokens`"),
    "data.filter_overlong_prompts": Key(bool, False, "`data.overlong=drop`"),
    "data.truncation": Key(str, "error", "`data.overlong`; `middle` is refused"),
    "data.shuffle": Key(bool, True, "`data.shuffle`"),
    "data.seed": Key(int, None, "`run.seed`"),
    "data.val_max_samples": Key(int, -1, "`eval.max_problems`"),
    "data.apply_chat_template_kwargs.enable_thinking": Key(bool, True, "`data.qwen3_thinking`"),
}
_SAMPLING = {
    f"{ROLLOUT}name": Key(str, None, "`rollout.engine`"),
    f"{ROLLOUT}n": Key(int, 1, "`rollout.samples`"),
    f"{ROLLOUT}temperature": Key(float, 1.0, "`rollout.temperature`"),
    f"{ROLLOUT}top_p": Key(float, 1.0, "`rollout.top_p`"),
    f"{ROLLOUT}top_k": Key(int, -1, "`rollout.top_k`"),
    f"{ROLLOUT}ignore_eos": Key(bool, False, "`rollout.ignore_eos`"),
    f"{ROLLOUT}prompt_length": Key(int, None, "Must be at least the longest prompt"),
    f"{ROLLOUT}response_length": Key(int, None, "`rollout.max_new_tokens`"),
    f"{ROLLOUT}max_model_len": Key(int, None, "Must hold the longest prompt and response"),
    f"{ROLLOUT}val_kwargs.n": Key(int, 1, "`eval.samples`"),
    f"{ROLLOUT}val_kwargs.do_sample": Key(bool, False, "`eval.temperature`"),
    f"{ROLLOUT}val_kwargs.temperature": Key(float, 0.0, "`eval.temperature`"),
    f"{ROLLOUT}val_kwargs.top_p": Key(float, 1.0, "`eval.top_p`"),
    f"{ROLLOUT}val_kwargs.top_k": Key(int, -1, "`eval.top_k`"),
}
_ADVANTAGES = {
    "algorithm.adv_estimator": Key(str, "gae", "`algorithm.advantage`, for `gae`, `grpo` and `rloo`"),
    "algorithm.norm_adv_by_std_in_grpo": Key(bool, True, "`algorithm.std`"),
    "algorithm.gamma": Key(float, 1.0, "`algorithm.gamma`"),
    "algorithm.lam": Key(float, 1.0, "`algorithm.lam`"),
    "algorithm.use_kl_in_reward": Key(bool, False, "`algorithm.kl_reward`, with `gae` only"),
    "algorithm.kl_ctrl.kl_coef": Key(float, 0.001, "`algorithm.kl_reward`"),
    "algorithm.kl_ctrl.type": Key(str, "fixed", "Must be `fixed` if the reward has a KL term"),
    "algorithm.kl_penalty": Key(str, "kl", "Must be `kl` if the reward has a KL term"),
    "algorithm.filter_groups.enable": Key(bool, False, "`rollout.dynamic_rounds`, which needs a number of steps"),
    "algorithm.filter_groups.metric": Key(str, "reward", "Must not include a length penalty"),
}
_LOSS = {
    f"{ACTOR}policy_loss.loss_mode": Key(str, "vanilla", "`algorithm.objective`"),
    f"{ACTOR}loss_agg_mode": Key(str, "token-mean", "`algorithm.aggregation`"),
    f"{ACTOR}loss_scale_factor": Key(int, None, "`algorithm.horizon`"),
    f"{ACTOR}clip_ratio": Key(float, 0.2, "`algorithm.clip_low` and `algorithm.clip_high`, unless each has its own"),
    f"{ACTOR}clip_ratio_low": Key(float | None, 0.2, "`algorithm.clip_low`"),
    f"{ACTOR}clip_ratio_high": Key(float | None, 0.2, "`algorithm.clip_high`"),
    f"{ACTOR}clip_ratio_c": Key(float | None, 3.0, "`algorithm.dual_clip`"),
    f"{ACTOR}tau_pos": Key(float, 1.0, "`algorithm.sapo_tau_positive`"),
    f"{ACTOR}tau_neg": Key(float, 1.05, "`algorithm.sapo_tau_negative`"),
    f"{ACTOR}entropy_coeff": Key(float, 0.0, "`algorithm.entropy_coef`"),
    f"{ACTOR}use_kl_loss": Key(bool, False, "`algorithm.kl_coef`"),
    f"{ACTOR}kl_loss_coef": Key(float, 0.001, "`algorithm.kl_coef`"),
    f"{ACTOR}kl_loss_type": Key(str, "low_var_kl", "`algorithm.kl_estimator`"),
    f"{CORRECTION}rollout_is": Key(str, None, "`algorithm.correction`"),
    f"{CORRECTION}rollout_is_threshold": Key(float | str, 2.0, "`algorithm.correction_cap`"),
    f"{CORRECTION}bypass_mode": Key(bool, False, "`algorithm.old_logprobs=sampler`"),
}
_UPDATES = {
    f"{ACTOR}ppo_mini_batch_size": Key(int, 256, "`train.minibatch_rows`, which counts rows, not prompts"),
    f"{ACTOR}ppo_epochs": Key(int, 1, "`train.passes`"),
    f"{OPTIM}lr": Key(float, 1e-6, "`optim.lr`"),
    f"{OPTIM}weight_decay": Key(float, 0.01, "`optim.weight_decay`"),
    f"{OPTIM}betas": Key(list, [0.9, 0.999], "`optim.beta1` and `optim.beta2`"),
    f"{OPTIM}clip_grad": Key(float, 1.0, "`optim.clip_grad`"),
    f"{OPTIM}lr_warmup_steps": Key(int | None, -1, "`optim.warmup_steps`"),
    f"{OPTIM}lr_warmup_steps_ratio": Key(float, 0.0, "`optim.warmup_steps`, if the number of steps is given"),
    f"{OPTIM}lr_scheduler_type": Key(str, "constant", "`optim.schedule`"),
    f"{OPTIM}lr_decay_steps": Key(int, None, "`optim.decay_steps`"),
    f"{OPTIM}min_lr": Key(float, 0.0, "`optim.min_lr`"),
    f"{OPTIM}min_lr_ratio": Key(float | None, 0.0, "`optim.min_lr`, as a share of `optim.lr`"),
}
_CRITIC = {
    "critic.enable": Key(bool, None, "Must not turn off the critic of `gae`"),
    "critic.model.path": Key(str, None, "Must be the actor's model"),
    "critic.optim.lr": Key(float, 1e-5, "`critic.lr`"),
    "critic.ppo_mini_batch_size": Key(int, None, "`critic.minibatch_rows`, which counts rows; by default the actor's"),
    "critic.cliprange_value": Key(float, 0.5, "`critic.clip`"),
    "critic.loss_agg_mode": Key(str, None, "Must be `token-mean`; by default the actor's"),
    "critic.ppo_epochs": Key(int, None, "Must equal the actor's"),
    "trainer.critic_warmup": Key(int, 0, "Must be 0 if there is a critic"),
} | {
    key.replace(ACTOR, "critic."): entry._replace(becomes="Must equal the actor's")
    for key, entry in _UPDATES.items()
    if key.startswith(OPTIM) and key != f"{OPTIM}lr"
}
_REWARD = {
    f"{REWARD_FILE}path": Key(str, None, "`reward.path`"),
    f"{REWARD_FILE}name": Key(str, "compute_score", "`reward.function`"),
    f"{REWARD_FILE}reward_kwargs": Key(dict, {}, "`reward.kwargs`"),
    "reward.reward_manager.name": Key(str, "naive", "Must be `naive`, `prime` or `dapo`"),
    "reward.reward_kwargs.max_resp_len": Key(int, None, "Must be the longest response, with an overlong penalty"),
    f"{OVERLONG}enable": Key(bool, False, "`reward.overlong_buffer`, with the manager `dapo`"),
    f"{OVERLONG}len": Key(int, None, "`reward.overlong_buffer`"),
    f"{OVERLONG}penalty_factor": Key(float, 1.0, "`reward.overlong_penalty`"),
}
_MODEL = {
    f"{MODEL}path": Key(str, "~/models/deepseek-llm-7b-chat", "`model.path`"),
    f"{MODEL}tokenizer_path": Key(str, None, "Must be the model's own"),
    "actor_rollout_ref.ref.model.path": Key(str, None, "`reference.path`"),
    f"{MODEL}lora_rank": Key(int, 0, "`lora.rank`"),
    f"{MODEL}lora_alpha": Key(float, 16.0, "`lora.alpha`"),
    f"{MODEL}target_modules": Key(str | list, "all-linear", "`lora.targets`"),
    f"{MODEL}lora.rank": Key(int, 0, "`lora.rank`"),
    f"{MODEL}lora.alpha": Key(float, 32.0, "`lora.alpha`"),
    f"{MODEL}lora.target_modules": Key(list, None, "`lora.targets`, in PEFT's names"),
    f"{MEGATRON}use_dist_checkpointing": Key(bool, False, "A warning that the weights come from `model.path`"),
    f"{MEGATRON}dtype": Key(str, "bfloat16", "`model.dtype`; `float16` is refused"),
    f"{ROLLOUT}dtype": Key(str, "bfloat16", "Must equal the trainer's"),
    f"{ROLLOUT}quantization": Key(str, None, "`fp8.rollout`"),
    f"{TRANSFORMER}fp8": Key(str, None, "`fp8.format`"),
    f"{TRANSFORMER}fp8_recipe": Key(str, "delayed", "`fp8.recipe`"),
    f"{MEGATRON}router_replay.mode": Key(str, "disabled", "`train.routing_replay`, for `R3`"),
    f"{ROLLOUT}enable_rollout_routing_replay": Key(bool, False, "`train.routing_replay`, with `R3`"),
}
_LAYOUT = {
    "model_engine": Key(str, "dp", "Decides which keys of recomputation and LoRA count"),
    f"{ACTOR}strategy": Key(str, "fsdp", "Decides which keys of recomputation and LoRA count"),
    f"{MEGATRON}tensor_model_parallel_size": Key(int, 1, "`parallel.tp`"),
    f"{MEGATRON}pipeline_model_parallel_size": Key(int, 1, "`parallel.pp`"),
    f"{MEGATRON}virtual_pipeline_model_parallel_size": Key(int, None, "`parallel.vpp`"),
    f"{MEGATRON}context_parallel_size": Key(int, 1, "`parallel.cp`"),
    f"{MEGATRON}expert_model_parallel_size": Key(int, 1, "`parallel.ep`"),
    f"{ACTOR}ulysses_sequence_parallel_size": Key(int, 1, "`parallel.cp`"),
    f"{ACTOR}veomni.expert_parallel_size": Key(int, 1, "`parallel.ep`"),
    f"{ACTOR}use_dynamic_bsz": Key(bool, False, "Decides which size of a micro-batch counts"),
    f"{ACTOR}ppo_max_token_len_per_gpu": Key(int, 16384, "`train.max_tokens`"),
    f"{ACTOR}ppo_micro_batch_size_per_gpu": Key(int, None, "`train.max_tokens`, which counts tokens, and ACPO's scope"),
    f"{MODEL}enable_gradient_checkpointing": Key(bool, True, "`train.recompute`, except under Megatron"),
    f"{TRANSFORMER}recompute_granularity": Key(str, None, "`train.recompute`"),
    f"{OPTIM}override_optimizer_config.optimizer_cpu_offload": Key(bool, False, "`train.offload_optimizer`"),
    f"{ROLLOUT}tensor_model_parallel_size": Key(int, 2, "`rollout.tp`"),
    f"{ROLLOUT}expert_parallel_size": Key(int, 1, "`rollout.ep`"),
    f"{ROLLOUT}data_parallel_size": Key(int, 1, "`rollout.attention_dp`, with expert parallelism"),
    "trainer.nnodes": Key(int, 1, "`cluster.nodes`"),
    "trainer.n_gpus_per_node": Key(int, 8, "`cluster.gpus_per_node`"),
    "trainer.device": Key(str, "cuda", "`cluster.gpus_per_node=0`, for `cpu`"),
}
_RUN = {
    "trainer.use_v1": Key(bool, True, "Decides whether `data.gen_batch_size` counts"),
    "trainer.total_epochs": Key(int, 30, "`run.epochs`"),
    "trainer.total_training_steps": Key(int, None, "`run.steps`"),
    "trainer.default_local_dir": Key(str, None, "`run.dir`; by default `checkpoints/PROJECT/EXPERIMENT`"),
    "trainer.resume_mode": Key(str, "auto", "Refused for `resume_path`: megarl cannot read verl's checkpoints"),
    "trainer.save_freq": Key(int, -1, "`run.save_every`"),
    "trainer.max_actor_ckpt_to_keep": Key(int, None, "`checkpoint.keep`"),
    "trainer.rollout_data_dir": Key(str, None, "`run.save_rollouts`"),
    "trainer.test_freq": Key(int, -1, "`eval.every`"),
    "trainer.val_before_train": Key(bool, True, "`eval.before`"),
    "trainer.logger": Key(str | list, ["console", "wandb"], "`tracking.loggers`"),
    "trainer.project_name": Key(str, "verl_examples", "`tracking.project`"),
    "trainer.experiment_name": Key(str, "gsm8k", "`tracking.name`"),
}
ACPO_KEYS = {
    "data.apply_chat_template": Key(bool, True, "`data.chat`"),
    f"{ACTOR}use_variance_adaptive_clip": Key(bool, False, "`algorithm.name=acpo`"),
    f"{ACTOR}variance_alpha": Key(float, 1.0, "`algorithm.acpo_alpha`"),
    f"{ACTOR}variance_base_clip": Key(float, 0.2, "`algorithm.acpo_base`"),
    f"{ACTOR}variance_clip_min": Key(float, 0.05, "`algorithm.acpo_min`"),
    f"{ACTOR}variance_clip_max": Key(float, 0.5, "`algorithm.acpo_max`"),
    f"{ACTOR}variance_num_bins": Key(int, 5, "`algorithm.acpo_bins`"),
    f"{ACTOR}use_cispo": Key(bool, False, "`algorithm.name=cispo`"),
    f"{ACTOR}clip_ratio_is_low": Key(float, 1.0, "`algorithm.cispo_low`"),
    f"{ACTOR}clip_ratio_is_high": Key(float, 0.45, "`algorithm.cispo_high`"),
    f"{ACTOR}use_entropy_top_k": Key(bool, False, "`algorithm.name=entropy_top`"),
    f"{ACTOR}use_entropy_bottom_k": Key(bool, False, "`algorithm.name=entropy_bottom`"),
    f"{ACTOR}entropy_k_ratio": Key(float, 0.2, "`algorithm.entropy_ratio`"),
    "algorithm.use_ar_lopti": Key(bool, False, "`algorithm.name=ar_lopti`"),
    "algorithm.use_lopti": Key(bool, None, "Must equal `algorithm.use_ar_lopti`"),
    "algorithm.ar_alpha": Key(float, 0.3, "`algorithm.ar_alpha`"),
    "algorithm.ar_tau": Key(float, 0.7, "`algorithm.ar_tau`"),
    "algorithm.ar_neg_adv_weight": Key(float, 1.0, "`algorithm.ar_negative_weight`"),
    "algorithm.lopti_prob_threshold": Key(float, 0.5, "`algorithm.lopti_threshold`"),
}
RISE_KEYS = {
    "trainer.online_critique": Key(bool, None, "`algorithm.name=rise` and `rise.critique`"),
    "data.critique_batch_size": Key(int, None, "`rise.critiques`"),
    "trainer.critique_prompt_idx": Key(int, 0, "`rise.template`"),
    "data.qwen3_thinking": Key(bool, True, "`data.qwen3_thinking`"),
    "trainer.save_rollout": Key(bool, False, "`run.save_rollouts`"),
    "reward_model.reward_func_path": Key(str, None, "`reward.path`"),
    "reward_model.ver_reward_func_path": Key(str, None, "`rise.reward_path`"),
    "custom_ver_reward_function.path": Key(str, None, "`rise.reward_path`"),
    "custom_ver_reward_function.name": Key(str, "compute_score", "`rise.reward_function`"),
    "custom_ver_reward_function.reward_kwargs": Key(dict, {}, "`rise.reward_kwargs`"),
}

TOPICS = {
    "Data": _DATA,
    "Sampling and validation": _SAMPLING,
    "Advantages": _ADVANTAGES,
    "The loss": _LOSS,
    "Updates": _UPDATES,
    "The critic": _CRITIC,
    "Rewards": _REWARD,
    "The model": _MODEL,
    "Layout and memory": _LAYOUT,
    "The run": _RUN,
    "ACPO's fork": ACPO_KEYS,
    "RISE's fork": RISE_KEYS,
}
KEYS = {key: entry for keys in TOPICS.values() for key, entry in keys.items()}

# Other releases and back ends have these names for the keys above. A name also stands for the keys below it.
OTHER_NAMES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_loop_source": "reward.reward_manager.source",
    "reward_model.reward_loop_module_path": "reward.reward_manager.module.path",
    "reward_model.reward_loop_class_name": "reward.reward_manager.module.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.overlong_buffer": "reward.reward_kwargs.overlong_buffer_cfg",
    "reward_model.enable": "reward.reward_model.enable",
    f"{ACTOR}grad_clip": f"{OPTIM}clip_grad",
    f"{OPTIM}warmup_style": f"{OPTIM}lr_scheduler_type",
    f"{OPTIM}lr_decay_style": f"{OPTIM}lr_scheduler_type",
    "critic.grad_clip": "critic.optim.clip_grad",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "critic.optim.lr_decay_style": "critic.optim.lr_scheduler_type",
    f"{ACTOR}fsdp_config.ulysses_sequence_parallel_size": f"{ACTOR}ulysses_sequence_parallel_size",
    f"{ACTOR}veomni.ulysses_parallel_size": f"{ACTOR}ulysses_sequence_parallel_size",
    f"{ACTOR}fsdp_config.dtype": f"{MEGATRON}dtype",
    f"{ACTOR}fsdp_config.mixed_precision.param_dtype": f"{MEGATRON}dtype",
    f"{ACTOR}router_replay.mode": f"{MEGATRON}router_replay.mode",
    f"{ACTOR}veomni.router_replay.mode": f"{MEGATRON}router_replay.mode",
}


def current_name(key: str) -> str:
    """Return the name under which the tables hold a key."""
    for other, name in OTHER_NAMES.items():
        if key == other or key.startswith(f"{other}."):
            return name + key.removeprefix(other)
    return key


def table_key(key: str) -> str | None:
    """Return the entry of `KEYS` that a key sets: the key itself, or the mapping that it is inside."""
    mappings = (name for name, entry in KEYS.items() if entry.kind is dict and key.startswith(f"{name}."))
    return key if key in KEYS else next(mappings, None)
