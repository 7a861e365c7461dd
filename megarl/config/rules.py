"""Settings that are valid one by one but cannot be honoured together."""

from megarl.config.schema import Config, RewardConfig
from megarl.config.show import HIDDEN
from megarl.errors import UserError


def check_rules(config: Config) -> None:
    data, rollout, optim, reward = config.data, config.rollout, config.optim, config.reward
    rules = [
        (not config.model.path, "model.path is required: a Hugging Face name or a folder."),
        (
            not data.train and not rollout.replay,
            "data.train is required: a JSONL or parquet file. Or set rollout.replay to saved rollouts.",
        ),
        ("{prompt}" not in data.template, "data.template must contain {prompt}, where the question goes."),
        (
            rollout.max_staleness > 0,
            "rollout.max_staleness above 0 is not supported: generation and training take turns. Set it to 0.",
        ),
        (
            rollout.replay and (config.run.epochs or 1) > 1,
            "rollout.replay trains on each saved step once. Remove run.epochs.",
        ),
        (
            rollout.replay and data.eval,
            "rollout.replay starts no engine, so data.eval cannot be evaluated. Set data.eval=null.",
        ),
        (
            config.eval.every and not data.eval and not rollout.replay,
            "eval.every needs held-out problems. Set data.eval, or eval.every=null.",
        ),
        (
            optim.schedule != "constant" and optim.min_lr > optim.lr,
            f"optim.min_lr ({optim.min_lr}) must not be above optim.lr ({optim.lr}).",
        ),
        (
            optim.decay_steps and optim.decay_steps <= optim.warmup_steps,
            f"optim.decay_steps counts the warm-up too, so it must be above {optim.warmup_steps}.",
        ),
        (
            optim.schedule == "constant" and (optim.min_lr or optim.decay_steps),
            "optim.min_lr and optim.decay_steps need a decay. Set optim.schedule to linear or cosine.",
        ),
        (
            (reward.kwargs or reward.function != RewardConfig().function) and not reward.path,
            "reward.function and reward.kwargs are for a reward file. Set reward.path, or remove them.",
        ),
        (
            HIDDEN in str([reward.kwargs, rollout.server_args]),
            f"A secret in this saved config was replaced by {HIDDEN}. Give it again, as an override.",
        ),
    ]
    for is_broken, message in rules:
        if is_broken:
            raise UserError(message)
