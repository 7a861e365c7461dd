"""The rules of each built-in environment's settings.

They are here and not in `megarl.envs`, because `load_config` applies them and the config imports no environment.
"""

from collections.abc import Callable

from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config

Rule = tuple[object, str]  # A value that is true if the config breaks the rule, and the message for that case.


def environment_rules(config: Config) -> list[Rule]:
    """Return the rules of all environments. A malformed setting is refused even if its environment is not in use."""
    in_use = config.rollout.environment if needs_engines(config) else None
    return [rule for name, rules_of in _RULES.items() for rule in rules_of(config, name == in_use)]


def _rise_rules(config: Config, is_in_use: bool) -> list[Rule]:
    rise, solutions = config.rise, config.rollout.prompts * config.rollout.samples
    return [
        (
            is_in_use and rise.critique and rise.critiques > solutions,
            f"rise.critiques can be at most the step's {solutions} solutions.",
        ),
        (
            isinstance(rise.template, str) and not ("{question}" in rise.template and "{solution}" in rise.template),
            "rise.template must be 0 to 3, or text that contains {question} and {solution}.",
        ),
        (any(len(pair) != 2 for pair in rise.ratings), "rise.ratings must be [reward, rating] pairs."),
        (
            is_in_use and config.rollout.dynamic_rounds,
            "rollout.dynamic_rounds draws a varying number of prompts, so it excludes RISE.",
        ),
    ]


def _external_rules(config: Config, is_in_use: bool) -> list[Rule]:
    function, command = config.agent.function, config.agent.command
    return [
        (function and command, "agent.function and agent.command are two agents. Set one of them to null."),
        (
            is_in_use and not (function or command),
            "rollout.environment=external needs agent.function or agent.command.",
        ),
        (
            (function or command) and config.rollout.environment != "external",
            "agent.function and agent.command need rollout.environment=external. Set it, or remove them.",
        ),
        (
            is_in_use and config.data.overlong.startswith("cut"),
            "The prompt of your own agent cannot be cut. Set data.overlong to drop or error.",
        ),
    ]


# By the value of `rollout.environment`. Each function is also told whether the run plays that environment's episodes.
_RULES: dict[str, Callable[[Config, bool], list[Rule]]] = {"rise": _rise_rules, "external": _external_rules}
