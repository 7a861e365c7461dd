"""A run's tasks. A task is data, an environment, a reward and a weight.

`TaskSpec` describes one. The public record `megarl.Task` is something smaller: one of a task's problems, drawn for one
step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import UserError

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
        return f"tasks.{self.name}: {message}" if self.name else message

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put the task's name before the message of any UserError in the block."""
        try:
            yield
        except UserError as error:
            if not self.name:
                raise
            raise UserError(self.labelled(str(error))) from error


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
