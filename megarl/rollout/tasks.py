"""What the coordinator and the workers exchange about a task, which `config/tasks.py` describes.

The coordinator loads each task's data (`task_data.py`) and mixes them (`mixture.py`), and every worker loads each
task's environment and reward (`task_runner.py`).
"""

from dataclasses import dataclass

from megarl.core.records import Task


@dataclass(frozen=True)
class Assignment:
    """A prompt that the coordinator sends to a worker."""

    task_name: str
    prompt: Task
    position: int | None = None  # In its task's stream of training prompts. None for a held-out problem.
    number: int = 0  # Of a training problem, among its task's.
