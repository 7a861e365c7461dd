"""The mini-batches, the optimizer and its schedule, and the critic."""

import math

from megarl.config.verl.draft import Draft
from megarl.config.verl.keys import ACTOR, KEYS, MODEL, OPTIM, ROLLOUT
from megarl.config.verl.releases import V0_2, V0_9
from megarl.config.verl.script import Script

_MINIBATCH, _SAMPLES = f"{ACTOR}ppo_mini_batch_size", f"{ROLLOUT}n"


def translate(script: Script, draft: Draft) -> None:
    draft.set("train.minibatch_rows", script[_MINIBATCH] * script[_SAMPLES], _MINIBATCH, _SAMPLES)
    draft.copy("train.passes", f"{ACTOR}ppo_epochs")
    _optimizer(script, draft)
    _schedule(script, draft)
    if script.has_critic:
        _critic(script, draft)
        _check_critic_matches_actor(script, draft)


def _optimizer(script: Script, draft: Draft) -> None:
    draft.copy("optim.lr", f"{OPTIM}lr")
    draft.copy("optim.weight_decay", f"{OPTIM}weight_decay")
    betas, clip = f"{OPTIM}betas", f"{OPTIM}clip_grad"
    if len(script[betas]) != 2:
        draft.refuse(betas, "Adam takes two numbers")
    for name, beta in zip(("optim.beta1", "optim.beta2"), script[betas], strict=False):
        draft.set(name, beta, betas)
    is_off = script[clip] == math.inf or (script[clip] == 0 and script.uses_megatron)
    draft.set("optim.clip_grad", None if is_off else script[clip], clip)
    if script.release is V0_9:
        is_ignored = {clip: script.spelling(clip) == f"{ACTOR}grad_clip", betas: script.uses_megatron}
        for key in is_ignored:
            if is_ignored[key] and script[key] != KEYS[key].default:
                draft.warn(f"{script.show(key)} is translated, though verl 0.9.1 does not pass it to the optimizer.")


def _schedule(script: Script, draft: Draft) -> None:
    schedule, ratio, decay = (OPTIM + name for name in ("lr_scheduler_type", "lr_warmup_steps_ratio", "lr_decay_steps"))
    length = decay if script[decay] else "trainer.total_training_steps"
    if (script[f"{OPTIM}lr_warmup_steps"] or 0) > 0:
        draft.copy("optim.warmup_steps", f"{OPTIM}lr_warmup_steps")
    elif script[ratio] and script[length] and math.isfinite(script[ratio]):
        draft.set("optim.warmup_steps", int(script[ratio] * script[length]), ratio, length)
    elif script[ratio]:
        draft.refuse(ratio, "megarl counts the warm-up in steps, so give lr_warmup_steps or total_training_steps")
    if draft["optim.warmup_steps"]:
        draft.warn("megarl's warm-up is one step ahead: its first step trains, and verl's has a learning rate of 0.")

    draft.copy("optim.schedule", schedule)
    if script[schedule] not in ("constant", "linear", "cosine"):
        draft.refuse(schedule, "megarl has constant, linear and cosine")
    elif script[schedule] != "constant":
        draft.copy("optim.decay_steps", length)
        if share := script[f"{OPTIM}min_lr_ratio"]:
            draft.set("optim.min_lr", share * draft["optim.lr"], f"{OPTIM}min_lr_ratio", f"{OPTIM}lr")
        else:
            draft.copy("optim.min_lr", f"{OPTIM}min_lr")


def _critic(script: Script, draft: Draft) -> None:
    draft.copy("critic.lr", "critic.optim.lr")
    draft.copy("critic.clip", "critic.cliprange_value")
    draft.set("critic.loss_scale", script.release.value_loss_scale)
    size = "critic.ppo_mini_batch_size" if script["critic.ppo_mini_batch_size"] else _MINIBATCH
    if script.release is V0_2:  # It does not multiply the critic's mini-batch by the samples.
        draft.copy("critic.minibatch_rows", size)
    elif size != _MINIBATCH:
        draft.set("critic.minibatch_rows", script[size] * script[_SAMPLES], size, _SAMPLES)
    if script["critic.enable"] is False:
        draft.refuse("critic.enable", "gae needs a critic")
    if script["trainer.critic_warmup"] > 1:  # verl counts steps from 1, and trains the actor from this one.
        draft.refuse("trainer.critic_warmup", "megarl trains the policy from the first step")
    aggregation = "critic.loss_agg_mode" if script["critic.loss_agg_mode"] else f"{ACTOR}loss_agg_mode"
    if script[aggregation] != "token-mean":
        draft.refuse(aggregation, "megarl's value loss is a mean over tokens, as with critic.loss_agg_mode=token-mean")


def _check_critic_matches_actor(script: Script, draft: Draft) -> None:
    """Refuse what verl can set for the critic alone. Its optimizer has its own defaults, and not the actor's values."""
    pairs = {key: key.replace("critic.", ACTOR) for key in KEYS if key.startswith("critic.optim.")}
    del pairs["critic.optim.lr"]
    pairs |= {"critic.model.path": f"{MODEL}path", "critic.ppo_epochs": f"{ACTOR}ppo_epochs"}
    for key, actors in pairs.items():
        if script[key] is not None and script[key] != script[actors]:
            draft.refuse(key, f"megarl's critic shares this setting with the policy, which has {script.show(actors)}")
    if script["critic.optim.min_lr"] and script["critic.optim.lr"] != script[f"{OPTIM}lr"]:
        draft.refuse("critic.optim.min_lr", "megarl scales the policy's final learning rate for the critic")
