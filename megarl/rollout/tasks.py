"""A run's tasks. A task is data, an environment, a reward and a weight.

`TaskSpec` describes one. The public record `megarl.Task` is something smaller: one of a task's problems, drawn for one
step. The coordinator loads each task's data (`task_data.py`) and mixes them (`mixture.py`), and every worker loads each
task's environment and reward (`task_runner.py`).
"""

from dataclasses import dataclass

from megarl.config.schema import Config
from megarl.core.records import Task


@dataclass(frozen=True)
class TaskSpec:
    """The settings of one task."""

    name: str  # Empty for the task that the config's top-level keys describe.
    config: Config  # The run's config as this task sees it: its data, environment, reward and sampling settings.
    weight: float = 1.0  # Its share of the training prompts, relative to the other tasks' weights.


@dataclass(frozen=True)
class Assignment:
    """A prompt that the coordinator sends to a worker."""

    task_name: str
    prompt: Task
    position: int | None = None  # In its task's stream of training prompts. None for a held-out problem.


def task_specs(config: Config) -> list[TaskSpec]:
    """Return the run's tasks. The config's `data`, `rollout.environment` and `reward` make up a single one."""
    return [TaskSpec("", config)]
