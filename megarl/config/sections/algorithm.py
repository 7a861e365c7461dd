"""The `algorithm`, `critic`, `reference`, `teacher` and `rise` sections of a config."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from megarl.config.methods import ADVANTAGES, METHODS, OBJECTIVES
from megarl.config.sections.setting import Auto, setting

if TYPE_CHECKING:  # mypy cannot follow a Literal that is built from a table.
    MethodName = str
else:
    MethodName = Literal[tuple(METHODS)]
Aggregation = Literal["seq-mean-token-mean", "token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]
KlEstimator = Literal["low_var_kl", "kl", "abs", "mse", "k1", "k2", "k3"]
StdKind = Literal["sample", "population", "none"]
Correction = Literal["none", "token_truncate", "sequence_truncate", "token_mask", "sequence_mask"]


@dataclass
class AlgorithmConfig:
    """These settings choose the advantages and the loss. [Methods](methods.md) has the formulas.

    The probability ratio is a token's current probability divided by its probability before the step's first update.
    """

    name: MethodName = setting(
        "grpo",
        "Use this method, which changes the defaults of other keys as the table below shows. A key that you set "
        "yourself wins.",
    )
    objective: str = setting(
        "clipped",
        "Compute each token's loss with this objective. It is a built-in from the table below, or your subclass of "
        "`megarl.Objective` as `file.py:Class` or `package.module:Class`.",
    )
    advantage: str = setting(
        "group",
        "Turn rewards into advantages with this estimator. It is a built-in from the table below, or your function as "
        "`file.py:name` or `package.module:name`.",
    )
    std: StdKind = setting(
        "sample",
        "Divide group-relative advantages by this standard deviation of the group's rewards. `sample` uses n - 1, "
        "`population` uses n, and `none` only subtracts the mean.",
    )
    std_epsilon: float = setting(
        1e-6, "Add this to a group's standard deviation before dividing its advantages by it.", above=0
    )
    clip_low: float = setting(0.2, "Clip the probability ratio from below at 1 minus this value.", at_least=0)
    clip_high: float = setting(0.2, "Clip the probability ratio from above at 1 plus this value.", at_least=0)
    clip_schedule: Literal["constant", "linear_decay", "cosine_decay"] = setting(
        "constant",
        "Scale `algorithm.clip_low` and `algorithm.clip_high` over the run. `constant` leaves them, `linear_decay` "
        "brings them to half, and `cosine_decay` to 0.",
    )
    dual_clip: float | None = setting(
        None,
        "Cap the probability ratio at this value where the advantage is negative, as dual-clip PPO does. `null` sets "
        "no cap.",
        above=1,
    )
    log_ratio_clamp: float | None = setting(
        20.0,
        "Clamp the log of the probability ratio to plus or minus this value, so that the ratio cannot overflow. "
        "`null` does not clamp.",
        above=0,
    )
    aggregation: Aggregation = setting(
        "seq-mean-token-mean",
        "Reduce a mini-batch's token losses in this way. `token-mean` averages over all tokens. The others average "
        "over rows, taking each row's mean (`seq-mean-token-mean`), its sum (`seq-mean-token-sum`), or its sum "
        "divided by `algorithm.horizon` (`seq-mean-token-sum-norm`).",
    )
    horizon: int | None = setting(
        None,
        "Divide each row's summed loss by this many tokens under `seq-mean-token-sum-norm`. `null` uses "
        "`rollout.max_new_tokens`.",
        at_least=1,
    )
    entropy_coef: float = setting(
        0.0, "Subtract the policy's entropy from the loss with this weight, which encourages exploration."
    )
    kl_coef: float = setting(
        0.0,
        "Add the KL divergence from the reference policy to the loss with this weight. The `reference` section says "
        "which model that is.",
        at_least=0,
    )
    kl_estimator: KlEstimator = setting(
        "low_var_kl",
        "Estimate the KL term of `algorithm.kl_coef` in this way. With d as the policy's log-prob minus the "
        "reference's, `kl` or `k1` is d, `mse` or `k2` is d²/2, `abs` is the size of d, and `low_var_kl` or `k3` is "
        "exp(-d) + d - 1, capped at 10.",
    )
    old_logprobs: Literal["trainer", "sampler"] = setting(
        "trainer",
        "Take the ratio's denominator from this source. `trainer` computes the log-probs again before the first "
        "update, and `sampler` uses those that the engine returned.",
    )
    correction: Correction | Auto = setting(
        "auto",
        "Weight each token's loss by the ratio of the trainer's probability to the sampler's, to correct for stale or "
        "FP8 samples. `token_truncate` and `sequence_truncate` cap the weight, `token_mask` and `sequence_mask` zero "
        "outliers, and `none` applies no weight. `auto` is `token_truncate` with staleness or FP8 unless "
        "`algorithm.old_logprobs=sampler`, and otherwise `none`.",
    )
    correction_cap: float = setting(
        2.0,
        "Cap the importance weights of `algorithm.correction` at this value. The masking modes instead zero a weight "
        "above this value or below its inverse.",
        above=1,
    )
    acpo_alpha: float = setting(
        3.0,
        "In ACPO, widen a probability bin's clip range by this multiple of the standard deviation of its ratios.",
        at_least=0,
    )
    acpo_base: float = setting(
        0.2,
        "In ACPO, start each bin's clip width from this value. The ratio is clipped at 1 plus or minus the width.",
        at_least=0,
    )
    acpo_min: float = setting(0.0, "In ACPO, keep each bin's clip width at or above this value.", at_least=0)
    acpo_max: float = setting(3.0, "In ACPO, keep each bin's clip width at or below this value.", at_least=0)
    acpo_bins: int = setting(
        5, "In ACPO, sort tokens into this many bins of equal width by their current probability.", at_least=1
    )
    acpo_scope: int | Literal["minibatch"] = setting(
        8,
        "In ACPO, compute the bins' statistics over this many consecutive rows. `minibatch` uses the whole mini-batch.",
        at_least=1,
    )
    cispo_low: float = setting(
        1.0, "In CISPO, clip the importance weight from below at 1 minus this value.", at_least=0
    )
    cispo_high: float = setting(
        0.45, "In CISPO, clip the importance weight from above at 1 plus this value.", at_least=0
    )
    ar_alpha: float = setting(
        0.3,
        "In AR-Lopti, scale each token's advantage by this value times its old probability, plus `algorithm.ar_tau`.",
    )
    ar_tau: float = setting(
        0.7,
        "In AR-Lopti, scale each token's advantage by this value plus `algorithm.ar_alpha` times its old probability.",
    )
    ar_negative_weight: float = setting(
        1.0, "In AR-Lopti, multiply negative advantages by this further factor.", at_least=0
    )
    lopti_threshold: float = setting(
        0.5,
        "In AR-Lopti, train tokens whose old probability is below this value in the first pass, and the rest in the "
        "second. A negative value sets the same threshold and swaps the passes.",
        at_least=-1,
        at_most=1,
    )
    entropy_ratio: float = setting(
        0.2,
        "Train only this fraction of each row's tokens under the objectives `entropy_top` and `entropy_bottom`.",
        above=0,
        at_most=1,
    )
    sapo_tau_positive: float = setting(
        1.0, "In SAPO, give the sigmoid this temperature where the advantage is positive.", above=0
    )
    sapo_tau_negative: float = setting(
        1.05,
        "In SAPO, give the sigmoid this temperature where the advantage is negative. A higher one fades sooner.",
        above=0,
    )
    dppo_divergence: Literal["tv", "kl"] = setting(
        "tv",
        "In DPPO, measure how far a token's probability has moved by total variation (`tv`) or by `kl` divergence. "
        "`algorithm.clip_high` limits a rise, and `algorithm.clip_low` a fall.",
    )
    gamma: float = setting(
        1.0,
        "Discount later tokens' rewards by this factor per token under `algorithm.advantage=gae`.",
        at_least=0,
        at_most=1,
    )
    lam: float = setting(
        1.0,
        "Use this lambda under `algorithm.advantage=gae`. At 1 advantages follow the whole return, and at 0 only the "
        "next value.",
        at_least=0,
        at_most=1,
    )
    kl_reward: float = setting(
        0.0,
        "Subtract the KL divergence from the reference policy from each token's reward with this weight. It needs "
        "`algorithm.advantage=gae`, and above 0 it loads a reference.",
        at_least=0,
    )
    kwargs: dict[str, Any] = setting(
        {},
        "Pass these values to your own plug-ins. An objective or an advantage function reads them as `config.kwargs`, "
        "and an environment or a dialogue as `self.config.algorithm.kwargs`.",
    )

    @property
    def is_supervised(self) -> bool:
        """Whether the policy imitates given responses, so that it is evaluated by its loss on them."""
        return self.objective == "sft"

    @property
    def uses_rewards(self) -> bool:
        """Whether rewards have any effect on the updates."""
        return self.advantage != "none" and not self.is_supervised

    @property
    def has_critic(self) -> bool:
        """Whether the advantage estimator trains a critic."""
        return self.advantage in ADVANTAGES and ADVANTAGES[self.advantage].needs.critic

    @property
    def has_reference(self) -> bool:
        """Whether a KL term or a built-in needs a frozen reference policy."""
        return self.reference_key is not None

    @property
    def reference_key(self) -> str | None:
        """The first key of this section whose value needs a frozen reference policy, or None."""
        objective, advantage = OBJECTIVES.get(self.objective), ADVANTAGES.get(self.advantage)
        needs_reference = {
            "kl_coef": self.kl_coef,
            "kl_reward": self.kl_reward,
            "objective": objective and objective.needs.reference,
            "advantage": advantage and advantage.needs.reference,
        }
        return next((key for key, is_needed in needs_reference.items() if is_needed), None)

    @property
    def compares_samples(self) -> bool:
        """Whether advantages compare the samples of a prompt, so that a single sample gets 0."""
        return self.advantage in ADVANTAGES and ADVANTAGES[self.advantage].compares_samples

    @property
    def may_pass_twice(self) -> bool:
        """Whether the objective may go through a rollout more than once. Any plug-in may."""
        return self.objective not in OBJECTIVES or OBJECTIVES[self.objective].passes > 1


@dataclass
class CriticConfig:
    """These settings apply to the value model that `algorithm.advantage=gae` trains."""

    lr: float = setting(
        9e-6,
        "Train the critic with this peak learning rate. It shares the rest of `optim`, with `optim.min_lr` scaled in "
        "proportion.",
        at_least=0,
    )
    minibatch_rows: int | None = setting(
        None,
        "Take one optimizer step of the critic for this many consecutive rows. `null` uses `train.minibatch_rows`.",
        at_least=1,
    )
    clip: float = setting(
        0.5,
        "Clip the critic's prediction to within this distance of its old one in the value loss, as PPO does.",
        above=0,
    )
    loss_scale: float = setting(0.5, "Multiply the critic's squared-error loss by this factor.", above=0)


@dataclass
class ReferenceConfig:
    """This section chooses the frozen policy that `algorithm.kl_coef` and `algorithm.kl_reward` compare with."""

    path: str | None = setting(
        None,
        "Use this model as the reference. It needs the policy's tokenizer, and may be of another family. `null` uses "
        "a frozen copy of `model.path` or, with `lora.rank`, the policy with its adapters turned off.",
    )


@dataclass
class TeacherConfig:
    """These settings add a teacher to any method. See [Distillation](distillation.md)."""

    path: str | None = setting(
        None,
        "Load this model on the trainer's ranks as a frozen teacher. It needs the policy's tokenizer, and may be of "
        "another family. `null` loads none.",
    )
    url: str | None = setting(
        None,
        "Ask the running SGLang server at this address, such as `http://node7:30000`, for the teacher's log-probs. "
        "The variable `TEACHER_API_KEY` holds its key. `null` asks no server.",
    )
    coef: float = setting(
        1.0, "Add the teacher's log-prob minus the policy's old one to each token's advantage with this weight."
    )
    offload: bool = setting(False, "Offload the teacher's weights to host memory between its forward passes.")

    @property
    def is_set(self) -> bool:
        return bool(self.path or self.url)


@dataclass
class RiseConfig:
    """These settings apply to `rollout.environment=rise`, where the policy also rates its own solutions.

    A critique is the policy's response to a prompt that asks it to rate one solution. See [Methods](methods.md#rise).
    """

    critique: bool = setting(
        True,
        "Train on critiques as well as on solutions. `false` is the paper's Zero-RL baseline, whose evaluations still "
        "ask for critiques.",
    )
    critiques: int = setting(
        8, "Pick this many of each step's solutions to be rated. Each gets `rollout.samples` critiques.", at_least=1
    )
    template: int | str = setting(
        0,
        "Ask for a critique with this prompt: your own text with `{question}` and `{solution}`, or a built-in one. "
        "0 gives the rating scale and asks for a short assessment, and 3 for a search of every line. 1 and 2 ask for "
        "a check step by step, and end with the scale as a list (1) or in prose (2).",
        at_least=0,
        at_most=3,
    )
    chat: bool = setting(True, "Send the prompt of `rise.template` through the model's chat template.")
    ratings: list[list[float]] = setting(
        [[1.0, 1.0], [-0.5, -0.5], [0.0, -0.5], [-1.0, -1.0]],
        "Map a solution's reward to the rating that a critique should give it, as `[reward, rating]` pairs. A "
        "solution with any other reward is not rated.",
    )
    reward_path: str | None = setting(
        None,
        "Score critiques with the reward function in this Python file or module. `null` scores them with the same "
        "reward as solutions.",
    )
    reward_function: str = setting("ver_reward_func", "Call the function of this name in `rise.reward_path`.")
    reward_kwargs: dict[str, Any] = setting({}, "Pass these keyword arguments to the function in `rise.reward_path`.")
    min_characters: int = setting(0, "Give a reward of -1 to any critique with fewer characters than this.", at_least=0)
