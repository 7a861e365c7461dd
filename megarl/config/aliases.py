"""Maps verl's keys, including those that the ACPO and RISE repositories add, to megarl's."""

from megarl.core.errors import UserError

_ACTOR = "actor_rollout_ref.actor."

# These keys are accepted as overrides.
ALIASES = {
    f"{_ACTOR}variance_alpha": "algorithm.acpo_alpha",
    f"{_ACTOR}variance_base_clip": "algorithm.acpo_base",
    f"{_ACTOR}variance_clip_min": "algorithm.acpo_min",
    f"{_ACTOR}variance_clip_max": "algorithm.acpo_max",
    f"{_ACTOR}variance_num_bins": "algorithm.acpo_bins",
    "trainer.online_critique": "rise.critique",
    "trainer.critique_prompt_idx": "rise.template",
    "data.critique_batch_size": "rise.critiques",
    "reward_model.reward_func_path": "reward.path",
    "reward_model.ver_reward_func_path": "rise.reward_path",
    "custom_reward_function.path": "reward.path",
    "custom_reward_function.name": "reward.function",
    "custom_reward_function.reward_kwargs": "reward.kwargs",
    "custom_ver_reward_function.path": "rise.reward_path",
    "custom_ver_reward_function.name": "rise.reward_function",
    "custom_ver_reward_function.reward_kwargs": "rise.reward_kwargs",
}
ACPO_SWITCH = f"{_ACTOR}use_variance_adaptive_clip"

# These keys are refused with a message that names ours, since many use other units or depend on keys that megarl lacks.
COUNTERPARTS = {
    "actor_rollout_ref.model.path": "model.path",
    "actor_rollout_ref.model.enable_gradient_checkpointing": "train.recompute",
    f"{_ACTOR}optim.lr": "optim.lr",
    f"{_ACTOR}optim.weight_decay": "optim.weight_decay",
    f"{_ACTOR}grad_clip": "optim.clip_grad",
    f"{_ACTOR}ppo_mini_batch_size": "train.minibatch_rows, which counts rows, not prompts",
    f"{_ACTOR}ppo_micro_batch_size_per_gpu": "train.max_tokens, which counts tokens",
    f"{_ACTOR}ppo_max_token_len_per_gpu": "train.max_tokens",
    f"{_ACTOR}clip_ratio": "algorithm.clip_low and algorithm.clip_high",
    f"{_ACTOR}clip_ratio_low": "algorithm.clip_low",
    f"{_ACTOR}clip_ratio_high": "algorithm.clip_high",
    f"{_ACTOR}clip_ratio_c": "algorithm.dual_clip",
    f"{_ACTOR}loss_agg_mode": "algorithm.aggregation",
    f"{_ACTOR}entropy_coeff": "algorithm.entropy_coef",
    f"{_ACTOR}kl_loss_coef": "algorithm.kl_coef",
    f"{_ACTOR}kl_loss_type": "algorithm.kl_estimator",
    f"{_ACTOR}use_cispo": "algorithm.name=cispo",
    f"{_ACTOR}clip_ratio_is_low": "algorithm.cispo_low",
    f"{_ACTOR}clip_ratio_is_high": "algorithm.cispo_high",
    f"{_ACTOR}use_entropy_top_k": "algorithm.name=entropy_top",
    f"{_ACTOR}use_entropy_bottom_k": "algorithm.name=entropy_bottom",
    f"{_ACTOR}entropy_k_ratio": "algorithm.entropy_ratio",
    "actor_rollout_ref.rollout.n": "rollout.samples",
    "actor_rollout_ref.rollout.name": "rollout.engine",
    "actor_rollout_ref.rollout.temperature": "rollout.temperature",
    "actor_rollout_ref.rollout.val_kwargs.n": "eval.samples",
    "algorithm.adv_estimator": "algorithm.advantage",
    "algorithm.kl_ctrl.kl_coef": "algorithm.kl_reward",
    "algorithm.use_ar_lopti": "algorithm.name=ar_lopti",
    "algorithm.ar_neg_adv_weight": "algorithm.ar_negative_weight",
    "algorithm.lopti_prob_threshold": "algorithm.lopti_threshold",
    "critic.optim.lr": "critic.lr",
    "critic.ppo_mini_batch_size": "critic.minibatch_rows",
    "data.train_files": "data.train",
    "data.val_files": "data.eval",
    "data.train_batch_size": "rollout.prompts",
    "data.max_prompt_length": "data.max_prompt_tokens",
    "data.max_response_length": "rollout.max_new_tokens",
    "data.truncation": "data.overlong",
    "trainer.default_local_dir": "run.dir",
    "trainer.total_epochs": "run.epochs",
    "trainer.total_training_steps": "run.steps",
    "trainer.save_freq": "run.save_every",
    "trainer.test_freq": "eval.every",
    "trainer.val_before_train": "eval.before",
    "trainer.n_gpus_per_node": "cluster.gpus_per_node",
    "trainer.nnodes": "cluster.nodes",
    "trainer.logger": "tracking.loggers",
    "trainer.project_name": "tracking.project",
    "trainer.experiment_name": "tracking.name",
}
_VERL_SECTIONS = ("actor_rollout_ref", "trainer", "reward_model")


def translate(key: str, text: str) -> tuple[str, str]:
    """Return an override's key and value in megarl's terms, or refuse a verl key. Hydra's leading `+` is dropped."""
    key = key.lstrip("+")
    if key == ACPO_SWITCH:
        objectives = {"true": "acpo", "false": "clipped"}
        if text.lower() not in objectives:
            raise UserError(f"{key} must be true or false, not {text!r}.")
        return "algorithm.objective", objectives[text.lower()]
    for alias, ours in ALIASES.items():
        if key == alias or key.startswith(f"{alias}."):
            return ours + key.removeprefix(alias), text
    if key in COUNTERPARTS:
        raise UserError(f"{key} is verl's key. Use {COUNTERPARTS[key]}.")
    if key.split(".")[0] in _VERL_SECTIONS and key.count(".") > 1:
        raise UserError(f"{key} is verl's key, and has no counterpart. docs/verl.md lists those that do.")
    return key, text
