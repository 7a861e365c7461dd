"""Refuses settings that are valid one by one but contradict each other."""

import re
from operator import attrgetter
from typing import get_args

from megarl.config.environment_rules import Rule, environment_rules
from megarl.config.method_rules import method_rules
from megarl.config.methods import OBJECTIVES
from megarl.config.mistakes import Mistakes
from megarl.config.row_sources import row_source
from megarl.config.schema import PLUGIN_SETTINGS, Config, RewardConfig
from megarl.config.sections.reward import RewardName
from megarl.config.task_rules import curriculum_rules, mixture_rules
from megarl.config.tasks import has_held_out, task_configs, task_specs
from megarl.core.errors import UserError, nearest
from megarl.core.placeholders import placeholders
from megarl.core.redaction import HIDDEN


def plugin_references(config: Config) -> list[tuple[str, str]]:
    """Return each setting of any task that names the user's own code, paired with that name."""
    values = [(key, attrgetter(key)(task)) for task in task_configs(config) for key in PLUGIN_SETTINGS]
    named = [(key, name) for key, value in values for name in (value if isinstance(value, list) else [value])]
    return [(key, name) for key, name in dict.fromkeys(named) if name is not None and name not in PLUGIN_SETTINGS[key]]


def check_urls(config: Config) -> None:
    """Refuse a judge without a URL, and any service URL that is malformed."""
    urls = {f"{part.key}.judge_url": part.config.judge_url for part in config.reward.parts}
    urls |= {key: attrgetter(key)(config) for key in ("tools.search_url", "tools.reader_url", "tools.summary_url")}
    mistakes = Mistakes()
    for part in config.reward.parts:
        if "judge" in part.config.built_in_names and not part.config.judge_url:
            mistakes.messages.append(
                f"{part.key}.name=judge needs JUDGE_URL or {part.key}.judge_url. Without a judge, use f1 or "
                "exact_match."
            )
    for key, url in urls.items():
        with mistakes.noting():
            _check_url(key, url)
    mistakes.raise_any()


def _check_url(key: str, url: str | None) -> None:
    if url and not re.fullmatch(r"https?://[^/\s<]+(/[^\s<]*)?", url):
        raise UserError(f"{key} must be a full URL that starts with http:// or https://.")


def check_reward_file(reward: RewardConfig) -> None:
    """Refuse the settings of a reward file where there is none, and a function's name in the file's place."""
    _check_terms(reward)
    for part in reward.parts:
        own, key = part.config, part.key
        if (own.kwargs or own.function != RewardConfig().function) and not own.path:
            raise UserError(f"{key}.function and {key}.kwargs are for a reward file. Set {key}.path, or remove them.")
        location, _, name = (own.path or "").rpartition(":")
        if location and name.isidentifier():  # Every other plug-in is named in this way.
            raise UserError(f"{key}.path takes only the file. Set {key}.path={location} and {key}.function={name}.")


def _check_terms(reward: RewardConfig) -> None:
    if reward.terms and (reward.path or reward.kwargs or reward.function != RewardConfig().function):
        raise UserError(
            "reward.terms replaces reward.path, reward.function and reward.kwargs. Move them into a term of their own."
        )
    for part in reward.parts:
        is_implicit = part.name in get_args(RewardName) and not reward.terms[part.name].keys() & {"name", "path"}
        if is_implicit and part.name != part.config.name:
            raise UserError(f"{part.key} would be scored by {part.config.name}. Set {part.key}.name={part.name}.")
    if reward.terms and reward.name not in {RewardConfig().name, *reward.built_in_names}:
        raise UserError(
            f"reward.terms replaces reward.name={reward.name}, and no term uses that reward. Set "
            f"reward.terms.answer.name={reward.name} to keep it, or reward.name={RewardConfig().name} to drop it."
        )
    if reward.correct_term and reward.correct_term not in reward.terms:
        advice = f"Did you mean {nearest(reward.correct_term, reward.terms)}?" if reward.terms else "Remove it."
        raise UserError(f"reward.correct_term={reward.correct_term} is not one of reward.terms. {advice}")


def check_rules(config: Config) -> None:
    """Raise a UserError that names every rule that the config breaks."""
    Mistakes(broken_rules(config)).raise_any()


def broken_rules(config: Config) -> list[str]:
    """Return the message of each rule that the config breaks. A task is named unless every task breaks the rule."""
    messages = [message for is_broken, message in mixture_rules(config) if is_broken]
    by_task = [(spec, _broken_by_task(spec.config, has_held_out(config))) for spec in task_specs(config)]
    for spec, own in by_task:
        messages += (m if all(m in other for _, other in by_task) else spec.labelled(m) for m in own)
    return messages


def _broken_by_task(config: Config, evaluates: bool) -> list[str]:
    data, rollout, optim, reward = config.data, config.rollout, config.optim, config.reward
    algorithm, rise, fp8 = config.algorithm, config.rise, config.fp8
    source, mistakes = row_source(config), Mistakes()
    mistakes.messages += (_not_a_plugin(key, name) for key, name in plugin_references(config) if ":" not in name)
    if source.needs_engines:
        with mistakes.noting():
            check_urls(config)
    with mistakes.noting():
        _check_url("teacher.url", config.teacher.url)
    with mistakes.noting():
        check_reward_file(reward)
    objective = OBJECTIVES.get(algorithm.objective)
    rules: list[Rule] = [
        (
            algorithm.clip_schedule != "constant" and objective and not objective.follows_clip_schedule,
            f"algorithm.objective={algorithm.objective} sets its own clip range, so algorithm.clip_schedule must be "
            "constant.",
        ),
        (
            objective and objective.needs.critic and not algorithm.has_critic,
            f"algorithm.objective={algorithm.objective} needs a critic. Set algorithm.advantage=gae.",
        ),
        (
            not all(isinstance(m.get(key), str) for m in config.agent.examples or [] for key in ("role", "content")),
            "Each of agent.examples needs a `role` and a `content`, both text.",
        ),
        (
            algorithm.kl_reward and not algorithm.has_critic,
            "algorithm.kl_reward is part of algorithm.advantage=gae. For a KL loss term, use algorithm.kl_coef.",
        ),
        (algorithm.acpo_min > algorithm.acpo_max, "algorithm.acpo_min must not be above algorithm.acpo_max."),
        *environment_rules(config),
        *method_rules(config),
        *curriculum_rules(config),
        (
            rollout.dynamic_rounds and source.needs_engines and (config.run.epochs or not config.run.steps),
            "rollout.dynamic_rounds draws a varying number of prompts. It needs run.steps, and excludes run.epochs.",
        ),
        (
            rollout.extra_prompt_count > rollout.prompts,
            f"rollout.extra_prompts can be at most rollout.prompts, which is {rollout.prompts}, since one step may "
            "have to train on all of them.",
        ),
        (
            (reward.overlong_buffer or 0) > rollout.max_new_tokens,
            f"reward.overlong_buffer can be at most rollout.max_new_tokens, which is {rollout.max_new_tokens}.",
        ),
        (
            not config.run.branch_keeps_data and not config.run.branch_from,
            "run.branch_keeps_data needs run.branch_from. Set it, or remove run.branch_keeps_data.",
        ),
        (not config.model.path, "model.path is required: a Hugging Face name or a folder."),
        (
            not placeholders(data.template),
            "data.template must contain {prompt}, where the question goes, or name a row's field.",
        ),
        (
            algorithm.correction not in ("auto", "none") and algorithm.old_logprobs == "sampler",
            "With algorithm.old_logprobs=sampler the ratio already holds the correction. "
            "Set algorithm.correction=none or algorithm.old_logprobs=trainer.",
        ),
        (
            (fp8.first_layers_bf16 or fp8.last_layers_bf16) and fp8.recipe in (None, "delayed"),
            "fp8.first_layers_bf16 and fp8.last_layers_bf16 need an fp8.recipe other than delayed.",
        ),
        (fp8.rollout_skip and not fp8.rollout, "fp8.rollout_skip needs fp8.rollout=true."),
        (
            not source.reads_data and (config.run.epochs or 1) > 1,
            f"{source.setting} trains on each saved step once. Remove run.epochs.",
        ),
        (
            not source.reads_data and data.eval and not algorithm.is_supervised,
            f"{source.setting} starts no engine, so data.eval cannot be evaluated. Set data.eval=null.",
        ),
        (
            config.eval.every and not evaluates and source.reads_data,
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
            HIDDEN in str([reward.kwargs, reward.terms, rise.reward_kwargs, algorithm.kwargs, rollout.server_args]),
            f"A secret in this saved config was replaced by {HIDDEN}. Give it again, as an override.",
        ),
    ]
    return mistakes.messages + [message for is_broken, message in rules if is_broken]


def _not_a_plugin(key: str, given: str) -> str:
    names = PLUGIN_SETTINGS[key]
    advice = f"Add the name of the class or function, as in {given}:NAME."
    if names and not given.endswith(".py"):
        advice = f"Did you mean {nearest(given, names)}?"
    choices = f"one of {', '.join(names)}, or " if names else ""
    return f"{key} must be {choices}file.py:name. {advice}"
