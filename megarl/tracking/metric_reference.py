"""What each name in metrics.jsonl means. `make docs` writes docs/metrics.md from this file.

Capitals in a name stand for a part that varies. An entry must make sense to someone who reads no other entry.
"""

from typing import NamedTuple


class Metric(NamedTuple):
    """One entry of the reference. Each field is one or more whole sentences."""

    meaning: str  # What is measured, and over what.
    unit: str  # Its unit or its range.
    when: str  # Which lines of metrics.jsonl have it.


_FRACTION = "It ranges from 0 to 1."
_COUNT = "It is a count."
_MEAN_COUNT = "It is a count per episode."
_TOKENS = "It is in tokens."
_NATS = "It is in nats per token."
_SECONDS = "It is in seconds."
_THROUGHPUT = "It is in tokens per second."
_STEPS = "It is in steps, from 0 to `rollout.max_staleness`."
_REWARD = "It is on the reward's own scale."
_NORM = "It is 0 or more, or null if every update was skipped."
_RANKS = "It is a whole number, 1 or more."

_EVERY_STEP = "It is logged at every step."
_NOT_IN_REPLAY = "It is logged at every step, except in a replay."
_IF_TRAINED = "It is logged at every step that trains on at least one row."
_IF_IT_HAPPENS = "The built-in rewards log it only at steps where it is above 0."
_IF_ABOVE_ZERO = "It is logged only at steps where it is above 0."
_STALE = "It is logged at every step when `rollout.max_staleness` is above 0."
_CORRECTION = "It is logged at every step that trains on a row while `algorithm.correction` is in effect."
_ACPO_BIN = "ACPO logs it at every step in which the bin has a token."
_CRITIC = "It is logged at every step of a run with a critic (`algorithm.advantage=gae`)."
_RISE = "RISE logs it at every step that has a critique."
_DIALOGUE = "Agents and dialogue plug-ins log it at every step, except in a replay."
_AGENT = "The built-in agent logs it at every step, except in a replay."
_EVALUATION = "It is logged at every evaluation."
_SOURCES = "It is logged at every evaluation when `data.eval` has more than one source."
_RISE_EVALUATION = "RISE logs it at every evaluation."

_REWARDS = {
    "reward/mean": Metric(
        "This is the mean reward of the step's episodes, after any length penalty. It leaves out failed episodes and "
        "RISE's critiques, and includes the groups that dynamic sampling discarded.",
        _REWARD,
        _EVERY_STEP,
    ),
    "reward/std": Metric(
        "This is the population standard deviation of the rewards of the step's episodes, taken across all groups. "
        "It leaves out failed episodes and RISE's critiques.",
        _REWARD,
        _EVERY_STEP,
    ),
    "reward/accuracy": Metric(
        "This is the fraction of the step's episodes that the reward judged correct. It leaves out failed episodes "
        "and RISE's critiques.",
        _FRACTION,
        _EVERY_STEP,
    ),
    "reward/constant_groups": Metric(
        "This is the fraction of the groups given to the trainer in which all episodes have the same reward. With "
        "group-relative advantages, such a group gives no gradient.",
        _FRACTION,
        _EVERY_STEP,
    ),
    "reward/errors": Metric(
        "This is the number of the step's episodes that failed, because the reward function raised an exception, a "
        "service was down, or a judge gave no verdict. Failed episodes are not trained on.",
        _COUNT,
        _EVERY_STEP,
    ),
    "reward/failed": Metric(
        "This is the fraction of the step's episodes that failed and so have no reward. The run stops when it is "
        "above 0.5 for three steps in a row.",
        _FRACTION,
        _EVERY_STEP,
    ),
    "reward/timeouts": Metric(
        "This is the number of the step's episodes whose reward function timed out. Each gets "
        "`reward.timeout_reward` and is trained on.",
        _COUNT,
        _EVERY_STEP,
    ),
    "reward/term/NAME": Metric(
        "This is the mean of the reward term NAME before its weight, over the step's episodes that have it.",
        "It is on the term's own scale.",
        "It is logged at every step for each of `reward.terms`, except in a replay.",
    ),
    "reward/extra/NAME": Metric(
        "This is the mean of the extra number NAME in the dict that a reward function returns, over the step's "
        "episodes that have it.",
        "It is in whatever unit the reward function uses.",
        "It is logged at every step in which the reward function returns NAME.",
    ),
    "reward/extra/no_answer": Metric(
        "This is the fraction of the step's scored responses in which no final answer was found.",
        _FRACTION,
        _IF_IT_HAPPENS,
    ),
    "reward/extra/unparsed_answer": Metric(
        "This is the fraction of the step's scored responses whose final answer could not be parsed.",
        _FRACTION,
        _IF_IT_HAPPENS,
    ),
    "reward/extra/unparsed_gold": Metric(
        "This is the fraction of the step's scored responses for which the data's gold answer could not be parsed.",
        _FRACTION,
        _IF_IT_HAPPENS,
    ),
    "reward/extra/comparison_error": Metric(
        "This is the fraction of the step's scored responses whose comparison with the gold answer raised an "
        "exception.",
        _FRACTION,
        _IF_IT_HAPPENS,
    ),
    "reward/extra/no_verdict": Metric(
        "This is the fraction of the step's judged episodes for which the LLM judge gave no clear verdict. Such an "
        "episode fails.",
        _FRACTION,
        "It is logged at every step in which the judge replies.",
    ),
}

_ROLLOUTS = {
    "rollout/rows": Metric(
        "This is the number of rows that the step's rollout gave to the trainer. A row is one prompt with one "
        "response, or one turn of a multi-turn episode.",
        _COUNT,
        _EVERY_STEP,
    ),
    "rollout/length": Metric(
        "This is the mean length of the step's responses. Each turn of a multi-turn episode counts as one response, "
        "and RISE's critiques are left out.",
        _TOKENS,
        _EVERY_STEP,
    ),
    "rollout/truncated": Metric(
        "This is the fraction of the step's responses that reached a length limit before they ended. RISE's "
        "critiques are left out.",
        _FRACTION,
        _EVERY_STEP,
    ),
    "rollout/replaced": Metric(
        "This is the number of groups that dynamic sampling discarded in the step. Their episodes still count in "
        "`reward/mean` and `reward/accuracy`.",
        _COUNT,
        "It is logged at every step when `rollout.dynamic_rounds` is above 0, except in a replay.",
    ),
    "rollout/logprob_gap": Metric(
        "This is the mean absolute difference between the engine's log-prob of a sampled token and the trainer's "
        "before the step's first update. It covers the rows that are trained on (only the first mini-batch with "
        "`algorithm.old_logprobs=sampler`), or one row if there are none. With current weights, only rounding "
        "should contribute.",
        _NATS,
        "It is logged at every step, but in a replay only if the saved rows have `logprobs`.",
    ),
    "rollout/staleness": Metric(
        "This is how far the weights that sampled a token lag behind the weights that train on it, as a mean over "
        "the response tokens given to the trainer.",
        _STEPS,
        _STALE,
    ),
    "rollout/max_staleness": Metric(
        "This is the largest lag between the weights that sampled a token and the weights that train on it, over "
        "the response tokens given to the trainer.",
        _STEPS,
        _STALE,
    ),
    "rollout/restarts": Metric(
        "This is the number of times that lost SGLang servers have been replaced since the command started. A "
        "resumed run counts from 0 again.",
        _COUNT,
        _EVERY_STEP,
    ),
    "data/overlong": Metric(
        "This is the number of prompts in the whole training set that were dropped or truncated for being too long. "
        "It does not change during a run.",
        _COUNT,
        _NOT_IN_REPLAY,
    ),
    "env/NAME": Metric(
        "This is the environment's counter NAME, summed over the step's groups. RISE counts `shortened` (solutions "
        "cut to fit the critique prompt), `unfit` (solutions whose critique prompt cannot fit) and `unrated` "
        "(solutions whose reward is not in `rise.ratings`).",
        _COUNT,
        "It is logged at every step in which a group has the counter, except in a replay.",
    ),
}

_POLICY = {
    "train/loss": Metric(
        "This is the policy's loss with its KL and entropy terms, as a mean over the step's optimizer updates.",
        "It can be negative, and its scale depends on the objective.",
        _EVERY_STEP,
    ),
    "train/grad_norm": Metric(
        "This is the L2 norm of the policy's gradient before clipping, as a mean over the step's optimizer updates "
        "that were not skipped.",
        _NORM,
        _EVERY_STEP,
    ),
    "train/lr": Metric(
        "This is the policy's learning rate, which is the same for all optimizer updates of a step.",
        "It follows the schedule that the `optim` settings define.",
        _EVERY_STEP,
    ),
    "train/updates": Metric(
        "This is the number of optimizer updates applied to the policy since the run began, without skipped ones.",
        _COUNT,
        _EVERY_STEP,
    ),
    "train/skipped": Metric(
        "This is the number of the step's policy updates that were skipped because the gradient was NaN or infinite.",
        _COUNT,
        _EVERY_STEP,
    ),
    "train/route_mismatch": Metric(
        "This is how often the policy's routers would have chosen other experts than the sampler's, counted over every "
        "token of a row and every layer with experts, in all of the policy's passes in the step.",
        _FRACTION,
        "It is logged with `train.routing_replay`, in a step that runs the policy on any row.",
    ),
    "train/rows": Metric(
        "This is the number of rows that the step trained on. Rows that cannot give a gradient, such as those with "
        "an advantage of 0, are skipped. An objective with two passes counts a row twice.",
        _COUNT,
        _EVERY_STEP,
    ),
    "train/tokens": Metric(
        "This is the number of prompt and response tokens that the step's policy updates ran through the model. A "
        "prefix that rows of a micro-batch share counts once.",
        _TOKENS,
        _EVERY_STEP,
    ),
    "train/row_tokens": Metric(
        "This is the number of prompt and response tokens that the step's policy updates would have run through the "
        "model without prefix sharing.",
        _TOKENS,
        _EVERY_STEP,
    ),
    "train/flops": Metric(
        "This is the estimated compute of the forward and backward passes of the step's policy updates, summed over "
        "all ranks. It leaves out activation recomputation and gradient-free passes.",
        "It is in FLOPs.",
        _EVERY_STEP,
    ),
    "train/entropy": Metric(
        "This is the entropy of the policy's next-token distribution at `rollout.temperature`, as a mean over the "
        "response tokens of the rows that are trained on.",
        _NATS,
        _IF_TRAINED,
    ),
    "train/ppo_kl": Metric(
        "This is a token's old log-prob minus its log-prob under the current weights, as a mean over the response "
        "tokens of the rows that are trained on. It estimates how far the step's updates moved the policy, and can "
        "be negative.",
        _NATS,
        _IF_TRAINED,
    ),
    "train/approx_kl": Metric(
        "This is half the squared difference between a token's current and old log-probs, as a mean over the "
        "response tokens of the rows that are trained on. It estimates how far the step's updates moved the policy, "
        "and is never negative.",
        _NATS,
        _IF_TRAINED,
    ),
    "train/pg_clipfrac": Metric(
        "This is the fraction of the step's response tokens whose loss came from the clipped importance ratio. The "
        "tokens of skipped rows count as not clipped.",
        _FRACTION,
        _IF_TRAINED,
    ),
    "train/pg_clipfrac_lower": Metric(
        "This is the fraction of the step's response tokens that have a negative advantage and an importance ratio "
        "above `algorithm.dual_clip`. The tokens of skipped rows count as not clipped.",
        _FRACTION,
        _IF_TRAINED,
    ),
    "train/clip_fraction": Metric(
        "This is the fraction of response tokens whose importance ratio lies outside the clip range, whatever the "
        "sign of their advantage, in the rows that are trained on.",
        _FRACTION,
        _IF_TRAINED,
    ),
    "train/kl": Metric(
        "This is the KL divergence from the policy to the reference model by `algorithm.kl_estimator`, as a mean "
        "over the response tokens of the rows that are trained on.",
        _NATS,
        "It is logged at every step that trains on a row when `algorithm.kl_coef` is above 0.",
    ),
    "train/teacher_kl": Metric(
        "This is a token's old log-prob minus the teacher's, as a mean over the step's response tokens. It estimates "
        "the KL divergence from the policy to the teacher, which distillation lowers.",
        _NATS,
        "It is logged at every step of a run with `teacher.path` or `teacher.url`.",
    ),
    "train/sapo_weight": Metric(
        "This is the factor by which SAPO's sigmoid scales a token's gradient, as a mean over the response tokens of "
        "the rows that are trained on.",
        "It ranges from 0 to 1, and is 1 where the policy has not moved.",
        "SAPO logs it at every step that trains on at least one row.",
    ),
    "advantage/NAME": Metric(
        "This is the number that an advantage function has given to `EpisodeInfo.log` as NAME.",
        "It is on that function's own scale.",
        "It is logged at every step in which the function logs NAME.",
    ),
    "train/reward_kl": Metric(
        "This is a token's old log-prob minus the reference model's, averaged within each response and then over "
        "the step's responses. The KL penalty on the reward is computed from this difference.",
        _NATS,
        "It is logged at every step when `algorithm.kl_reward` is above 0.",
    ),
    "correction/weight": Metric(
        "This is the importance weight that corrects for stale or FP8 sampling, after truncation or masking, as a "
        "mean over the response tokens of the rows that are trained on.",
        "It ranges from 0 to `algorithm.correction_cap`, and is 1 when engine and trainer agree.",
        _CORRECTION,
    ),
    "correction/clipped": Metric(
        "This is the fraction of response tokens whose importance weight was truncated or masked at "
        "`algorithm.correction_cap`, in the rows that are trained on.",
        _FRACTION,
        _CORRECTION,
    ),
}

_METHODS = {
    "train/binN/count": Metric(
        "This is the number of trained response tokens in ACPO's probability bin N, where bin 0 holds the least "
        "likely tokens.",
        _TOKENS,
        "ACPO logs it at every step that trains on at least one row.",
    ),
    "train/binN/deviation": Metric(
        "This is the standard deviation of the importance ratio within ACPO's probability bin N. It is computed for "
        "each set of `algorithm.acpo_scope` rows, and averaged over the bin's tokens.",
        "It is a ratio's spread, 0 or more.",
        _ACPO_BIN,
    ),
    "train/binN/width": Metric(
        "This is the half-width of the clip range that ACPO chose for probability bin N, as a mean over the bin's "
        "tokens.",
        "It ranges from `algorithm.acpo_min` to `algorithm.acpo_max`.",
        _ACPO_BIN,
    ),
    "train/extra_passes": Metric(
        "This is the number of the step's updates that needed an extra forward pass, because rows that share ACPO's "
        "statistics fell into different micro-batches. Raising `train.max_tokens` can avoid such passes.",
        _COUNT,
        _IF_ABOVE_ZERO,
    ),
    "train/lopti_low_prob_ratio": Metric(
        "This is the fraction of response tokens whose old probability is below the absolute value of "
        "`algorithm.lopti_threshold`, in the rows that are trained on.",
        _FRACTION,
        "AR-Lopti logs it at every step that trains on at least one row.",
    ),
    "critic/loss": Metric(
        "This is the critic's clipped squared error per response token, times `critic.loss_scale`, as a mean over "
        "the step's critic updates.",
        "It is in squared units of the reward.",
        _CRITIC,
    ),
    "critic/grad_norm": Metric(
        "This is the L2 norm of the critic's gradient before clipping, as a mean over the step's critic updates that "
        "were not skipped.",
        _NORM,
        _CRITIC,
    ),
    "critic/skipped": Metric(
        "This is the number of the step's critic updates that were skipped because the gradient was NaN or infinite.",
        _COUNT,
        _CRITIC,
    ),
    "critic/value": Metric(
        "This is the value that the critic predicts during its updates, as a mean over the step's response tokens.",
        _REWARD,
        _CRITIC,
    ),
    "critic/vf_clipfrac": Metric(
        "This is the fraction of the step's response tokens whose value loss came from the clipped prediction.",
        _FRACTION,
        _CRITIC,
    ),
    "critique/reward": Metric(
        "This is the mean reward of the step's critiques, which are the episodes in which the policy rates one of "
        "its own solutions.",
        _REWARD,
        _RISE,
    ),
    "critique/accuracy": Metric(
        "This is the fraction of the step's critiques in which the policy gave its own solution the correct rating.",
        _FRACTION,
        _RISE,
    ),
    "critique/balanced_accuracy": Metric(
        "This is the mean of the critiques' accuracies for each correct rating that occurs in the step. With two "
        "ratings, always giving the same one scores 0.5.",
        _FRACTION,
        _RISE,
    ),
    "critique/commonest": Metric(
        "This is the accuracy that the step's critiques would have if they all gave the rating that is most often "
        "correct. It is the baseline for `critique/accuracy`.",
        _FRACTION,
        _RISE,
    ),
}

_AGENTS = {
    "agent/turns": Metric(
        "This is the number of turns that the policy takes in an episode, as a mean over the step's episodes.",
        _MEAN_COUNT,
        _DIALOGUE,
    ),
    "agent/max_turns": Metric(
        "This is the largest number of turns that the policy took in any of the step's episodes.", _COUNT, _DIALOGUE
    ),
    "agent/overflowed": Metric(
        "This is the fraction of the step's episodes that filled the context window.",
        _FRACTION,
        _DIALOGUE,
    ),
    "agent/rewritten_tokens": Metric(
        "This is the amount of history that the chat template changed between turns, as a mean over the step's "
        "episodes. Changed history cannot be shared as a prefix, so the trainer computes it again.",
        "It is in tokens per episode.",
        _DIALOGUE,
    ),
    "agent/crashed": Metric(
        "This is the fraction of the step's episodes in which your own agent crashed, hung or returned no result.",
        _FRACTION,
        "It is logged at every step of a run with `rollout.environment=external`.",
    ),
    "agent/calls": Metric(
        "This is the number of tool calls that the policy attempts, as a mean over the step's episodes. A call in the "
        "last turn that `agent.max_turns` allows is neither run nor counted.",
        _MEAN_COUNT,
        _AGENT,
    ),
    "agent/valid_calls": Metric(
        "This is the number of tool calls that parse, name an existing tool and match its schema, as a mean over the "
        "step's episodes.",
        _MEAN_COUNT,
        _AGENT,
    ),
    "agent/valid_call_rate": Metric(
        "This is the fraction of the step's attempted tool calls that parse, name an existing tool and match its "
        "schema.",
        _FRACTION,
        "The built-in agent logs it at every step in which a call is attempted.",
    ),
    "agent/tool_errors": Metric(
        "This is the number of tool calls that returned an error message to the model, as a mean over the step's "
        "episodes.",
        _MEAN_COUNT,
        _AGENT,
    ),
    "agent/NAME": Metric(
        "This is the counter NAME that an environment keeps in `Episode.counts` or `Chat.counts`, as a mean over the "
        "step's episodes. The research tools count `unsummarized`, the pages passed on whole because the summarizer "
        "failed.",
        _MEAN_COUNT,
        "It is logged at every step in which an episode has the counter.",
    ),
}

_PERFORMANCE = {
    "time/step": Metric(
        "This is the wall-clock time of the whole step, without evaluation and checkpointing.", _SECONDS, _EVERY_STEP
    ),
    "time/rollout": Metric(
        "This is the part of the step in which the trainer waited for generation and rewards, or read a replay file.",
        _SECONDS,
        _EVERY_STEP,
    ),
    "time/handover": Metric(
        "This is the part of the step in which colocated servers released their memory and the trainer reloaded its "
        "state. It is near 0 when they share no device.",
        _SECONDS,
        _EVERY_STEP,
    ),
    "time/update": Metric(
        "This is the part of the step spent training, including the gradient-free passes and the critic's updates.",
        _SECONDS,
        _EVERY_STEP,
    ),
    "time/push": Metric(
        "This is the part of the step spent on the weight sync, which sends the updated weights to the engines.",
        _SECONDS,
        _EVERY_STEP,
    ),
    "time/generating": Metric(
        "This is how long the busiest engine had at least one request in flight since the previous step's rollout "
        "was collected. Held-out problems do not count, nor does the trainer's turn on shared devices.",
        _SECONDS,
        _NOT_IN_REPLAY,
    ),
    "time/packing": Metric(
        "This is the part of `time/update` that rank 0 spent planning micro-batches, fetching rows and packing them. "
        "Packing that ran beside the model does not count.",
        _SECONDS,
        _EVERY_STEP,
    ),
    "speed/rollout_tokens": Metric(
        "This is the end-to-end throughput: the response tokens given to the trainer, divided by `time/step`.",
        _THROUGHPUT,
        _EVERY_STEP,
    ),
    "speed/update_tokens": Metric(
        "This is the throughput of training on all ranks together: `train/row_tokens` divided by `time/update`. A "
        "shared prefix counts once for each row that has it.",
        _THROUGHPUT,
        _EVERY_STEP,
    ),
    "speed/shared": Metric(
        "This is the fraction of the trained rows' tokens that prefix sharing saved in the step's policy updates.",
        _FRACTION,
        _EVERY_STEP,
    ),
    "speed/tflops": Metric(
        "This is the compute rate of one rank during training: `train/flops` divided by `time/update` and by the "
        "number of ranks.",
        "It is in TFLOP/s.",
        _EVERY_STEP,
    ),
    "speed/mfu": Metric(
        "This is the model FLOPs utilisation of training: `speed/tflops` divided by the GPU's published dense "
        "bfloat16 rate, or by a CPU rank's measured matmul rate.",
        "It is a ratio, where 1 is that peak rate.",
        "It is logged at every step on a CPU, or on a GPU that `megarl plan --gpu` knows.",
    ),
    "memory/peak_gib": Metric(
        "This is the peak memory of the rank that used the most. On a GPU it is what torch allocated during the "
        "step, and on a CPU it is the resident memory since the process started.",
        "It is in GiB.",
        _EVERY_STEP,
    ),
    "parallel/tp": Metric("This is the size of Megatron's tensor-parallel group.", _RANKS, _EVERY_STEP),
    "parallel/pp": Metric("This is the size of Megatron's pipeline-parallel group.", _RANKS, _EVERY_STEP),
    "parallel/cp": Metric("This is the size of Megatron's context-parallel group.", _RANKS, _EVERY_STEP),
    "parallel/ep": Metric("This is the size of Megatron's expert-parallel group.", _RANKS, _EVERY_STEP),
    "parallel/dp": Metric("This is the size of Megatron's data-parallel group.", _RANKS, _EVERY_STEP),
}

_HELD_OUT = {
    "eval/accuracy": Metric(
        "This is the fraction of held-out episodes that the reward judged correct, over all sources together. Failed "
        "episodes are left out.",
        _FRACTION,
        _EVALUATION,
    ),
    "eval/loss": Metric(
        "This is the policy's negative log-likelihood of the held-out responses, as a mean over all their tokens.",
        _NATS,
        "It is logged at every evaluation of `sft`, in place of the other held-out metrics.",
    ),
    "eval/reward": Metric(
        "This is the mean reward of the held-out episodes, over all sources together. Failed episodes are left out.",
        _REWARD,
        _EVALUATION,
    ),
    "eval/length": Metric(
        "This is the mean length of the held-out responses. Each turn of a multi-turn episode counts as one response.",
        _TOKENS,
        _EVALUATION,
    ),
    "eval/truncated": Metric(
        "This is the fraction of held-out responses that reached a length limit before they ended.",
        _FRACTION,
        _EVALUATION,
    ),
    "eval/errors": Metric(
        "This is the number of held-out episodes that failed and so have no reward. If all of them fail, the run "
        "saves a checkpoint and stops.",
        _COUNT,
        _EVALUATION,
    ),
    "eval/timeouts": Metric(
        "This is the number of held-out episodes whose reward function timed out.", _COUNT, _EVALUATION
    ),
    "eval/source/NAME/accuracy": Metric(
        "This is the fraction of the held-out episodes from source NAME that the reward judged correct. NAME may "
        "contain slashes.",
        _FRACTION,
        _SOURCES,
    ),
    "eval/source/NAME/reward": Metric(
        "This is the mean reward of the held-out episodes from source NAME, which may contain slashes.",
        _REWARD,
        _SOURCES,
    ),
    "eval/critique/accuracy": Metric(
        "This is the self-verification accuracy: the fraction of its own held-out solutions to which the policy "
        "gives the correct rating.",
        _FRACTION,
        _RISE_EVALUATION,
    ),
    "eval/critique/balanced_accuracy": Metric(
        "This is the mean of the held-out critiques' accuracies for each correct rating. With two "
        "ratings, always giving the same one scores 0.5.",
        _FRACTION,
        _RISE_EVALUATION,
    ),
    "eval/critique/reward": Metric(
        "This is the mean reward of the critiques in which the policy rates its own held-out solutions.",
        _REWARD,
        _RISE_EVALUATION,
    ),
    "eval/critique/commonest": Metric(
        "This is the accuracy that the held-out critiques would have if they all gave the rating that is most often "
        "correct. It is the baseline for `eval/critique/accuracy`.",
        _FRACTION,
        _RISE_EVALUATION,
    ),
    "eval/agent/NAME": Metric(
        "This is a statistic of the held-out multi-turn episodes, such as the mean number of `turns` or of tool "
        "`calls`. It is computed exactly as `agent/NAME` is for training episodes.",
        "It is a count per episode, except that `valid_call_rate` and `overflowed` range from 0 to 1.",
        "Agents and other multi-turn environments log it at every evaluation.",
    ),
}

_TASK = "It is logged at every step that draws from the task."
_TASK_EVALUATION = "It is logged at every evaluation, for each task with held-out data."
_CURRICULUM = "It is logged at every step of a run with a curriculum."
_OF_A_TASK = {
    "reward": ("This is the mean reward of the {} of task NAME, without failed ones.", _REWARD),
    "accuracy": ("This is the fraction of the scored {} of task NAME that its reward judged correct.", _FRACTION),
    "failed": ("This is the fraction of the {} of task NAME that failed, and have no reward.", _FRACTION),
    "length": ("This is the mean length of a response, or of a turn, in the {} of task NAME.", _TOKENS),
    "truncated": ("This is the fraction of the responses that were cut off, in the {} of task NAME.", _FRACTION),
}

_TASKS = {
    "task/NAME/prompts": Metric(
        "This is the number of prompts that the step drew from task NAME, including any that dynamic sampling "
        "discarded.",
        _COUNT,
        "It is logged at every step, for each task whose weight is above 0.",
    ),
    **{
        f"task/NAME/{prefix}{name}": Metric(meaning.format(episodes), unit, when)
        for prefix, episodes, when in (("", "step's episodes", _TASK), ("eval/", "held-out episodes", _TASK_EVALUATION))
        for name, (meaning, unit) in _OF_A_TASK.items()
    },
    "curriculum/solved": Metric(
        "This is the fraction of the training problems whose last `curriculum.patience` groups were all correct.",
        _FRACTION,
        _CURRICULUM,
    ),
    "curriculum/unsolved": Metric(
        "This is the fraction of the training problems whose last `curriculum.patience` groups were all wrong.",
        _FRACTION,
        _CURRICULUM,
    ),
    "curriculum/unseen": Metric(
        "This is the fraction of the training problems that have not had a scored episode yet.", _FRACTION, _CURRICULUM
    ),
    "task/NAME/curriculum/KIND": Metric(
        "This is the fraction of the training problems of task NAME that are `solved`, `unsolved` or `unseen`.",
        _FRACTION,
        "It is logged at every step, for each task that has a curriculum.",
    ),
}

# The entries by the heading that they have in docs/metrics.md.
METRIC_SECTIONS: dict[str, dict[str, Metric]] = {
    "Rewards": _REWARDS,
    "Rollouts": _ROLLOUTS,
    "Tasks and curricula": _TASKS,
    "Policy updates": _POLICY,
    "ACPO, AR-Lopti, PPO's critic and RISE": _METHODS,
    "Agents": _AGENTS,
    "Time, speed and memory": _PERFORMANCE,
    "Evaluation": _HELD_OUT,
}
METRICS = {name: " ".join(metric) for section in METRIC_SECTIONS.values() for name, metric in section.items()}
# A step that lacks one of these had a value of 0.
OMITTED_IF_ZERO = {
    name
    for section in METRIC_SECTIONS.values()
    for name, metric in section.items()
    if metric.when in (_IF_IT_HAPPENS, _IF_ABOVE_ZERO)
}
