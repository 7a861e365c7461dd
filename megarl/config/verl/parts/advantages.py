"""The advantage estimator, the KL term of the reward, and dynamic sampling."""

from megarl.config.verl.draft import Draft
from megarl.config.verl.keys import ACTOR, ROLLOUT
from megarl.config.verl.releases import V0_2
from megarl.config.verl.script import Script

_ESTIMATORS = {"gae": "gae", "grpo": "group", "grpo_vectorized": "group", "rloo": "rloo", "rloo_vectorized": "rloo"}
# verl never trains on a step that is not full, so its limit on rounds can only end a run. This one is hard to reach.
_DYNAMIC_ROUNDS = 100


def translate(script: Script, draft: Draft) -> None:
    advantage = _ESTIMATORS.get(script["algorithm.adv_estimator"])
    if advantage is None:
        draft.refuse("algorithm.adv_estimator", "megarl has gae, grpo and rloo; see docs/extending/advantages.md")
    draft.set("algorithm.advantage", advantage, "algorithm.adv_estimator")
    if advantage == "gae":
        draft.copy("algorithm.gamma", "algorithm.gamma")
        draft.copy("algorithm.lam", "algorithm.lam")
    elif advantage and script[f"{ROLLOUT}n"] == 1:
        draft.refuse(f"{ROLLOUT}n", "verl gives a group of one its reward as advantage, and megarl gives it 0")
    if advantage == "group":
        normalizes = "algorithm.norm_adv_by_std_in_grpo"
        draft.set("algorithm.std", "sample" if script[normalizes] else "none", normalizes)
    _kl_reward(script, draft)
    _dynamic_sampling(script, draft)


def _kl_reward(script: Script, draft: Draft) -> None:
    switch, coefficient = "algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef"
    # verl 0.2 has no switch: the term is in the reward whenever it is not in the loss.
    is_in_loss_instead = script.release is V0_2 and switch not in script and script[f"{ACTOR}use_kl_loss"]
    if is_in_loss_instead or not script[coefficient]:
        return
    if not script[switch]:
        if coefficient in script and switch not in script:
            draft.warn(f"{script.show(coefficient)} has no effect in verl, since {switch} is off by default.")
        return
    draft.set("algorithm.kl_reward", script[coefficient], coefficient, switch)
    if not script.has_critic:
        draft.refuse(switch, f"megarl has this term only with gae; {ACTOR}use_kl_loss puts one in the loss")
    if script["algorithm.kl_ctrl.type"] != "fixed":
        draft.refuse("algorithm.kl_ctrl.type", "megarl's KL weight is fixed")
    if script["algorithm.kl_penalty"].removesuffix("+") not in ("kl", "k1"):
        draft.refuse("algorithm.kl_penalty", "the KL term of megarl's reward is the plain log-ratio, kl")


def _dynamic_sampling(script: Script, draft: Draft) -> None:
    switch = "algorithm.filter_groups.enable"
    if not script[switch]:
        return
    draft.set("rollout.dynamic_rounds", _DYNAMIC_ROUNDS, switch)
    del draft.settings["run.epochs"]
    if draft["run.steps"]:
        draft.warn("With dynamic sampling, only run.steps ends the run, and trainer.total_epochs does not.")
    else:
        draft.refuse(switch, "megarl's dynamic sampling does not count epochs, so add trainer.total_training_steps")
