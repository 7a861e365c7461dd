"""A run's tasks. A task is data, an environment, a reward and a weight.

`TaskSpec` describes one. The public record `megarl.Task` is something smaller: one of a task's problems, drawn for one
step.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.mistakes import prefixing_errors
from megarl.config.schema import Config

# The keys of each group together name one thing. A task that sets a key of the first kind inherits none of the group.
_NAMING_KEYS = {
    "reward": (("name", "path", "terms"), ("function", "kwargs", "correct_term")),
    "agent": (("function", "command"), ()),
}


@dataclass(frozen=True)
class TaskSpec:
    """The settings of one task."""

    name: str  # Empty for the task that the config's top-level keys describe.
    config: Config  # The run's config as this task sees it: its data, environment, reward and sampling settings.
    weight: float = 1.0  # Its share of the training prompts, relative to the other tasks' weights.

    def key(self, setting: str) -> str:
        """Return the name of one of this task's settings in the run's config."""
        return f"tasks.{self.name}.{setting}" if self.name else setting

    def labelled(self, message: str) -> str:
        return task_prefix(self.name) + message

    def named_in_errors(self) -> AbstractContextManager[None]:
        """Put the task's name before the message of any UserError in the block."""
        return prefixing_errors(task_prefix(self.name))


def task_prefix(name: str) -> str:
    """Return what starts a message about a task. The top-level task has no name, and gets nothing."""
    return f"tasks.{name}: " if name else ""


def task_specs(config: Config) -> list[TaskSpec]:
    """Return the run's tasks, by name. Without `tasks`, the config's own sections make up a single one.

    With them, a top-level `data.eval` is one more task, which is only evaluated.
    """
    if not config.tasks:
        return [TaskSpec("", config)]
    shared = replace(config, tasks={}, data=replace(config.data, eval=None))
    specs = [_task(name, config.tasks[name], shared) for name in sorted(config.tasks)]
    if config.data.eval:
        specs.append(TaskSpec("", replace(shared, data=replace(config.data, train=None)), weight=0))
    return specs


def task_configs(config: Config) -> list[Config]:
    """Return the config as each of its tasks sees it."""
    return [spec.config for spec in task_specs(config)]


def has_held_out(config: Config) -> bool:
    """Return whether any task has held-out data."""
    return any(task.data.eval for task in task_configs(config))


def _task(name: str, own: dict[str, Any], shared: Config) -> TaskSpec:
    sections = {}
    for section, values in own.items():
        if section != "weight":
            inherited = getattr(shared, section)
            naming, dependent = _NAMING_KEYS.get(section, ((), ()))
            cleared = (*naming, *dependent) if values.keys() & naming else ()
            defaults = {key: value for key, value in vars(type(inherited)()).items() if key in cleared}
            sections[section] = replace(inherited, **defaults | values)
    config, weight = replace(shared, **sections), own.get("weight", 1.0)
    return TaskSpec(name, config if weight else replace(config, data=replace(config.data, train=None)), weight)
