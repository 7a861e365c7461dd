"""The few keys of verl's ACPO and RISE forks that work as overrides. `megarl from-verl` translates all others."""

from megarl.config.values import SETTINGS
from megarl.config.verl.keys import KEYS, current_name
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

_VERL_SECTIONS = ("actor_rollout_ref", "trainer", "reward_model")
_ADVICE = "`megarl from-verl` translates a whole command, with verl's units and defaults; see docs/verl.md."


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
    entry = None if key in SETTINGS else KEYS.get(current_name(key))
    if entry and entry.becomes.startswith("`"):
        raise UserError(f"{key} is verl's key. Use {entry.becomes.replace('`', '')}. {_ADVICE}")
    if entry or (key.split(".")[0] in _VERL_SECTIONS and "." in key):
        raise UserError(f"{key} is verl's key, and has no counterpart as an override. {_ADVICE}")
    return key, text
