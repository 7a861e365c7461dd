"""The built-in objectives, advantage estimators and methods.

One entry here and one file in `megarl/algorithms/` make a built-in. The entry feeds `algorithm.objective` or
`algorithm.advantage`, `algorithm.name`, the checks of a config, the memory planner and docs/configuration.md. It names
its code as a string, so that all of those work without importing torch.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the trainer must compute for an objective or an advantage estimator.

    Attributes:
        old_logprobs: Log-probs from before the rollout's first update. If nothing needs them, their forward pass is
            skipped and `LossInputs.old_logprobs` is the current log-probs, detached.
        entropy_gradient: The loss differentiates `LossInputs.entropy`. Its value is always there.
        reference: A frozen reference policy, which gives `LossInputs.ref_logprobs`.
        critic: A value model, trained beside the policy.
        fields: The names of further per-token tensors, which arrive in `LossInputs.fields`.
        all_rows: A row whose advantage is 0 still has a gradient, so the trainer may not drop it.
    """

    old_logprobs: bool = True
    entropy_gradient: bool = False
    reference: bool = False
    critic: bool = False
    fields: tuple[str, ...] = ()
    all_rows: bool = False

    def __or__(self, other: "Needs") -> "Needs":
        """Return everything that either side needs."""
        return Needs(
            old_logprobs=self.old_logprobs or other.old_logprobs,
            entropy_gradient=self.entropy_gradient or other.entropy_gradient,
            reference=self.reference or other.reference,
            critic=self.critic or other.critic,
            fields=tuple(dict.fromkeys([*self.fields, *other.fields])),
            all_rows=self.all_rows or other.all_rows,
        )


@dataclass(frozen=True)
class ObjectiveEntry:
    """A built-in value of `algorithm.objective`."""

    code: str  # `module:Class`, in megarl.algorithms.objectives.
    help: str
    # With a preset, the name is also an `algorithm.name`, which selects this objective and sets these `algorithm` keys.
    preset: dict[str, Any] | None = None
    needs: Needs = Needs()
    passes: int = 1  # How many times the trainer goes through a rollout's mini-batches.
    follows_clip_schedule: bool = True


@dataclass(frozen=True)
class AdvantageEntry:
    """A built-in value of `algorithm.advantage`."""

    # `module:function`, in megarl.algorithms.advantages. It is an `Estimator`, or with a critic a `CriticEstimator`.
    code: str
    help: str
    preset: dict[str, Any] | None = None  # As in `ObjectiveEntry`.
    needs: Needs = Needs(old_logprobs=False)
    compares_samples: bool = False  # With one sample per prompt, every advantage is 0.


@dataclass(frozen=True)
class MethodEntry:
    """A value of `algorithm.name`: new defaults, by section and key, which files and overrides can change again."""

    help: str
    defaults: dict[str, dict[str, Any]]


_DAPO = {"clip_high": 0.3, "dual_clip": 3.0}
_PPO = {"advantage": "gae", "aggregation": "token-mean"}

OBJECTIVES = {
    "clipped": ObjectiveEntry(
        "clipped:Clipped", "The surrogate loss of PPO, GRPO and DAPO clips the probability ratio."
    ),
    "acpo": ObjectiveEntry(
        "acpo:Acpo",
        "ACPO bins tokens by probability, and widens each bin's clip range with the standard deviation of its ratios.",
        preset=_DAPO,
        follows_clip_schedule=False,
    ),
    "cispo": ObjectiveEntry(
        "cispo:Cispo", "CISPO weights the policy gradient by the clipped, detached ratio.", preset=_DAPO
    ),
    "ar_lopti": ObjectiveEntry(
        "ar_lopti:ArLopti",
        "AR-Lopti scales advantages by token probability, and trains unlikely and likely tokens in separate passes.",
        preset=_DAPO | {"clip_high": 0.24},
        passes=2,
    ),
    "entropy_top": ObjectiveEntry(
        "entropy_selection:EntropyTop",
        "The clipped loss trains only the highest-entropy tokens of each row.",
        preset=_DAPO | {"entropy_ratio": 0.2},
    ),
    "entropy_bottom": ObjectiveEntry(
        "entropy_selection:EntropyBottom",
        "The clipped loss trains only the lowest-entropy tokens of each row.",
        preset=_DAPO | {"entropy_ratio": 0.8},
    ),
    "gspo": ObjectiveEntry(
        "gspo:Gspo",
        "GSPO clips one ratio for each row, the geometric mean of its tokens' ratios.",
        preset={"clip_low": 3e-4, "clip_high": 4e-4},
    ),
    "sapo": ObjectiveEntry(
        "sapo:Sapo", "SAPO replaces the clip with a sigmoid of the ratio.", preset={}, follows_clip_schedule=False
    ),
    "dppo": ObjectiveEntry(
        "dppo:Dppo",
        "DPPO masks a token whose probability has moved too far in the direction of its advantage.",
        preset={"aggregation": "token-mean"},
    ),
    "sft": ObjectiveEntry(
        "sft:Sft",
        "Supervised fine-tuning maximizes the likelihood of given responses, and starts no engine.",
        preset={"advantage": "none", "aggregation": "token-mean"},
        needs=Needs(old_logprobs=False, all_rows=True),
    ),
}

ADVANTAGES = {
    "group": AdvantageEntry(
        "group_relative:estimate",
        "An episode's advantage is its reward minus its group's mean, divided by the group's standard deviation.",
        compares_samples=True,
    ),
    "rloo": AdvantageEntry(
        "group_relative:leave_one_out",
        "In RLOO, an episode's advantage is its reward minus the mean of the others in its group.",
        preset={"aggregation": "seq-mean-token-sum"},
        compares_samples=True,
    ),
    "none": AdvantageEntry("group_relative:zeros", "Rewards are not learned from. Only a teacher gives advantages."),
    "gae": AdvantageEntry(
        "gae:estimate",
        "Generalized advantage estimation gives each token an advantage from the values of a trained critic.",
        needs=Needs(old_logprobs=False, critic=True),
    ),
}


def _methods_from(key: str, entries: dict[str, ObjectiveEntry] | dict[str, AdvantageEntry]) -> dict[str, MethodEntry]:
    """Return a method for each entry that has a preset."""
    return {
        name: MethodEntry(entry.help, {"algorithm": {key: name, **entry.preset}})
        for name, entry in entries.items()
        if entry.preset is not None
    }


METHODS = {
    "grpo": MethodEntry("GRPO trains the clipped loss on group-relative advantages.", {}),
    "dapo": MethodEntry("DAPO is GRPO with a higher upper clip and a dual clip.", {"algorithm": _DAPO}),
    **_methods_from("objective", OBJECTIVES),
    **_methods_from("advantage", ADVANTAGES),
    "ppo": MethodEntry("PPO trains the clipped loss on a critic's advantages.", {"algorithm": _PPO}),
    "distill": MethodEntry(
        "On-policy distillation moves the policy towards a teacher on the policy's own samples, with no reward.",
        {"algorithm": {"advantage": "none", "aggregation": "token-mean"}},
    ),
    "rise": MethodEntry(
        "RISE is PPO in which the model also learns to verify its own solutions.",
        {"algorithm": _PPO, "rollout": {"environment": "rise"}, "reward": {"name": "rise"}},
    ),
}
