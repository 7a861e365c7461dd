"""The built-in environments, and the lookup of `rollout.environment` among them and the plug-ins."""

from typing import TYPE_CHECKING

from megarl.config.schema import Config
from megarl.config.tasks import task_configs
from megarl.core.errors import UserError
from megarl.core.plugins import load_plugin
from megarl.envs.agent.spec import AgentSpec
from megarl.envs.external.spec import ExternalSpec
from megarl.envs.rise.spec import RiseSpec
from megarl.envs.spec import EnvironmentSpec, SingleTurnSpec

if TYPE_CHECKING:
    from megarl.envs.environment import Environment

_SETTING = "rollout.environment"
BUILT_IN: dict[str, type[EnvironmentSpec]] = {
    "single_turn": SingleTurnSpec,
    "rise": RiseSpec,
    "agent": AgentSpec,
    "external": ExternalSpec,
}


def environment_spec(config: Config) -> EnvironmentSpec:
    """Return the spec of the config's environment. No plug-in is loaded for it."""
    return BUILT_IN.get(config.rollout.environment, EnvironmentSpec)(config)


def max_concurrent_episodes(config: Config) -> int | None:
    """Return the most episodes of all tasks that run on one server at a time, or None if a task sets no limit."""
    limits = [environment_spec(task).max_concurrent_episodes() or 0 for task in task_configs(config)]
    return sum(limits) if all(limits) else None


def environment_class(name: str) -> "type[Environment]":
    """Import and return the class of a built-in environment or a plug-in."""
    from megarl.envs.environment import Environment  # The memory planner imports this module, and needs only specs.

    loaded = load_plugin(_SETTING, BUILT_IN[name].class_path if name in BUILT_IN else name)
    if not (isinstance(loaded, type) and issubclass(loaded, Environment)):
        raise UserError(f"{_SETTING}: {name} must be a subclass of megarl.Environment.")
    return loaded
