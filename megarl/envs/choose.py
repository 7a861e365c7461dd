"""From `rollout.environment` to its class."""

from megarl.config.schema import PLUGIN_SETTINGS
from megarl.core.errors import UserError
from megarl.core.plugins import load_plugin
from megarl.envs.environment import Environment

_SETTING = "rollout.environment"
_BUILT_IN = {
    "single_turn": "environment:SingleTurn",
    "rise": "rise.environment:Rise",
    "agent": "agent.environment:Agent",
}


def environment_class(name: str) -> type[Environment]:
    kind = load_plugin(_SETTING, f"megarl.envs.{_BUILT_IN[name]}" if name in PLUGIN_SETTINGS[_SETTING] else name)
    if not (isinstance(kind, type) and issubclass(kind, Environment)):
        raise UserError(f"{_SETTING}: {name} must be a subclass of megarl.Environment.")
    return kind
