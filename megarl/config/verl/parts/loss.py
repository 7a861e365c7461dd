"""The method's name, its policy loss, and the terms and weights around that loss."""

import math

from megarl.config.verl.draft import Draft
from megarl.config.verl.keys import ACTOR, CORRECTION
from megarl.config.verl.releases import V0_9
from megarl.config.verl.script import Script

_MODE, _AGGREGATION, _DUAL_CLIP = f"{ACTOR}policy_loss.loss_mode", f"{ACTOR}loss_agg_mode", f"{ACTOR}clip_ratio_c"
_MODES = {"vanilla": "clipped", "gspo": "gspo", "sapo": "sapo", "cispo": "cispo", "dppo_tv": "dppo", "dppo_kl": "dppo"}
_AGGREGATIONS = ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm")
_KL_ESTIMATORS = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
_NO_UPPER_CLIP = 1e9  # No ratio reaches it, because the log-ratio is clamped at 20.
_RARE_RATIO = 1e4  # verl's own way to turn a cap off is a number of this size.

# The objectives of ACPO's fork: the switch of each, and its settings by megarl's names.
_FORK_OBJECTIVES = {
    "acpo": (
        f"{ACTOR}use_variance_adaptive_clip",
        {
            "acpo_alpha": f"{ACTOR}variance_alpha",
            "acpo_base": f"{ACTOR}variance_base_clip",
            "acpo_min": f"{ACTOR}variance_clip_min",
            "acpo_max": f"{ACTOR}variance_clip_max",
            "acpo_bins": f"{ACTOR}variance_num_bins",
        },
    ),
    "cispo": (
        f"{ACTOR}use_cispo",
        {"cispo_low": f"{ACTOR}clip_ratio_is_low", "cispo_high": f"{ACTOR}clip_ratio_is_high"},
    ),
    "ar_lopti": (
        "algorithm.use_ar_lopti",
        {
            "ar_alpha": "algorithm.ar_alpha",
            "ar_tau": "algorithm.ar_tau",
            "ar_negative_weight": "algorithm.ar_neg_adv_weight",
            "lopti_threshold": "algorithm.lopti_prob_threshold",
        },
    ),
    "entropy_top": (f"{ACTOR}use_entropy_top_k", {"entropy_ratio": f"{ACTOR}entropy_k_ratio"}),
    "entropy_bottom": (f"{ACTOR}use_entropy_bottom_k", {"entropy_ratio": f"{ACTOR}entropy_k_ratio"}),
}


def translate(script: Script, draft: Draft) -> None:
    _clip_range(script, draft)
    _extra_terms(script, draft)
    _aggregation(script, draft)
    _verls_objective(script, draft)
    _forks_objective(script, draft)
    _correction(script, draft)
    _name(script, draft)


def _clip_range(script: Script, draft: Draft) -> None:
    both, sides = f"{ACTOR}clip_ratio", {side: f"{ACTOR}clip_ratio_{side}" for side in ("low", "high")}
    for side, key in sides.items():
        draft.copy(f"algorithm.clip_{side}", both if script[key] is None else key)
    if both in script and any(key not in script and script[key] not in (None, script[both]) for key in sides.values()):
        draft.warn(
            f"{script.show(both)} has no effect in verl {script.release.name}, where clip_ratio_low and "
            "clip_ratio_high are 0.2 unless they are set."
        )
    draft.set("algorithm.dual_clip", None if script[_DUAL_CLIP] == math.inf else script[_DUAL_CLIP], _DUAL_CLIP)


def _extra_terms(script: Script, draft: Draft) -> None:
    draft.copy("algorithm.entropy_coef", f"{ACTOR}entropy_coeff")
    if script[f"{ACTOR}use_kl_loss"]:
        draft.set("algorithm.kl_coef", script[f"{ACTOR}kl_loss_coef"], f"{ACTOR}kl_loss_coef", f"{ACTOR}use_kl_loss")
        estimator = script[f"{ACTOR}kl_loss_type"]
        if estimator.removesuffix("+") not in _KL_ESTIMATORS:
            draft.refuse(f"{ACTOR}kl_loss_type", f"megarl has {', '.join(_KL_ESTIMATORS)}")
        elif estimator.endswith("+"):
            draft.warn(f"{estimator} has the gradient of k2, so training is the same, but the logged KL is k2's.")
            estimator = "k2"
        draft.set("algorithm.kl_estimator", estimator, f"{ACTOR}kl_loss_type")
    if draft["algorithm.kl_coef"] or draft["algorithm.kl_reward"]:
        draft.copy_if_given("reference.path", "actor_rollout_ref.ref.model.path")


def _aggregation(script: Script, draft: Draft) -> None:
    draft.copy("algorithm.aggregation", _AGGREGATION)
    if script[_AGGREGATION] not in _AGGREGATIONS:
        draft.refuse(_AGGREGATION, f"megarl has {', '.join(_AGGREGATIONS)}")
    elif script[_AGGREGATION] == "seq-mean-token-sum-norm":
        draft.copy("algorithm.horizon", f"{ACTOR}loss_scale_factor")
        if script.release is not V0_9:
            draft.warn("megarl divides this loss by the number of rows, as verl 0.9 does and older releases do not.")
        elif not draft["algorithm.horizon"]:
            draft.warn("Without loss_scale_factor, verl divides by a batch's padded width, and megarl by its limit.")


def _verls_objective(script: Script, draft: Draft) -> None:
    mode = script[_MODE]
    if mode not in _MODES:
        draft.refuse(_MODE, f"megarl has {', '.join(_MODES)}; see docs/extending/objectives.md")
    objective = _MODES.get(mode, "clipped")
    draft.set("algorithm.objective", objective, _MODE)
    if objective != "clipped":
        draft.set("algorithm.dual_clip", None, _MODE)
    if objective == "sapo":
        draft.copy("algorithm.sapo_tau_positive", f"{ACTOR}tau_pos")
        draft.copy("algorithm.sapo_tau_negative", f"{ACTOR}tau_neg")
        draft.set("algorithm.aggregation", "seq-mean-token-mean", _MODE)  # verl's SAPO ignores loss_agg_mode.
        has_terms = draft["algorithm.entropy_coef"] or draft["algorithm.kl_coef"]
        if has_terms and script[_AGGREGATION] != "seq-mean-token-mean":
            draft.refuse(_AGGREGATION, "megarl aggregates the KL and entropy terms like SAPO, by seq-mean-token-mean")
    elif objective == "cispo":
        # megarl's CISPO also masks the tokens outside PPO's clip range, and verl's masks none.
        for side, never_reached in {"low": 1.0, "high": _NO_UPPER_CLIP}.items():
            draft.settings[f"algorithm.cispo_{side}"] = draft.settings[f"algorithm.clip_{side}"]
            draft.set(f"algorithm.clip_{side}", never_reached, _MODE)
    elif objective == "dppo":
        draft.set("algorithm.dppo_divergence", mode.removeprefix("dppo_"), _MODE)
        if (script[_DUAL_CLIP] or math.inf) < _RARE_RATIO:
            draft.refuse(_DUAL_CLIP, f"megarl's DPPO does not truncate the ratio, so set {_RARE_RATIO:.0f} or more")


def _forks_objective(script: Script, draft: Draft) -> None:
    for objective, (switch, settings) in _FORK_OBJECTIVES.items():
        if not script[switch]:
            continue
        if draft["algorithm.objective"] != "clipped":
            draft.refuse(switch, f"megarl cannot combine it with {draft['algorithm.objective']}")
        draft.set("algorithm.objective", objective, switch)
        for name, source in settings.items():
            draft.copy(f"algorithm.{name}", source)
    if script["algorithm.use_lopti"] not in (None, script["algorithm.use_ar_lopti"]):
        draft.refuse("algorithm.use_lopti", "megarl has AR and Lopti only together")
    if draft["algorithm.objective"] == "acpo":
        # The fork computes its bins' statistics over one micro-batch.
        draft.copy_if_given("algorithm.acpo_scope", f"{ACTOR}ppo_micro_batch_size_per_gpu")
        if script[f"{ACTOR}use_dynamic_bsz"]:
            draft.refuse(f"{ACTOR}use_dynamic_bsz", "it changes ACPO's clip ranges, which megarl takes over fixed rows")


def _correction(script: Script, draft: Draft) -> None:
    level, threshold, bypass = (CORRECTION + name for name in ("rollout_is", "rollout_is_threshold", "bypass_mode"))
    if script[bypass]:  # The ratio then holds the correction, and verl applies no further weight.
        draft.set("algorithm.old_logprobs", "sampler", bypass)
    elif script[level] is None:
        if draft["fp8.rollout"] or draft["fp8.recipe"]:  # megarl would correct these by default.
            draft.set("algorithm.correction", "none", level)
    elif script[level] not in ("token", "sequence"):
        draft.refuse(level, "megarl weights by token or by sequence")
    elif isinstance(script[threshold], float):
        draft.set("algorithm.correction", f"{script[level]}_truncate", level)
        draft.copy("algorithm.correction_cap", threshold)
    elif upper := _symmetric_bound(script[threshold]):
        draft.set("algorithm.correction", f"{script[level]}_mask", level, threshold)
        draft.set("algorithm.correction_cap", upper, threshold)
    else:
        draft.refuse(threshold, "megarl masks outside a bound and its inverse, such as 0.5_2.0")


def _symmetric_bound(bounds: str) -> float | None:
    """Return the upper bound of verl's `lower_upper`, if the lower one is its inverse."""
    try:
        lower, upper = map(float, bounds.split("_"))
    except ValueError:
        return None
    return upper if math.isclose(lower * upper, 1) else None


def _name(script: Script, draft: Draft) -> None:
    """Choose the nearest method. It only sets defaults, and the config overrides those that differ from verl's."""
    if script["trainer.online_critique"] is not None:
        draft.set("algorithm.name", "rise", "trainer.online_critique")
    elif draft["algorithm.objective"] != "clipped":
        draft.settings["algorithm.name"] = draft.settings["algorithm.objective"]
    elif draft["algorithm.advantage"] == "group" and draft["algorithm.clip_high"] > draft["algorithm.clip_low"]:
        draft.set("algorithm.name", "dapo", "algorithm.adv_estimator", f"{ACTOR}clip_ratio_high")
    else:
        name = {"gae": "ppo", "rloo": "rloo"}.get(draft["algorithm.advantage"], "grpo")
        draft.set("algorithm.name", name, "algorithm.adv_estimator")
