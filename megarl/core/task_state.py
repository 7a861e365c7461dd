"""What a run remembers of each task: its place in the data, and how the policy has done on each problem."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from megarl.core.records import DataCursor, Floats, Ints, Problem

# One problem's history. `Candidates` explains the columns.
HISTORY = np.dtype([("episodes", np.int32), ("correct", np.int32), ("streak", np.int32)])


@dataclass(frozen=True)
class TaskState:
    """One task's part of a checkpoint."""

    cursor: DataCursor = DataCursor()
    weight: float = 1.0
    counted: int = 0  # The prompts that it has been trained on since the tasks' weights last changed.
    data_id: str = ""  # Identifies a named task's data and their order. It outlasts a pause of the task.
    history: NDArray[np.void] | None = field(default=None, compare=False)  # [problems], of `HISTORY`.


@dataclass(frozen=True)
class Candidates:
    """The training problems of one task, for `curriculum.choose`. Each array is [problems], and read-only.

    Attributes:
        task: The task's name, which is empty in a run without `tasks`.
        step: The step that the prompts are for, from 1.
        problems: The problems themselves.
        episodes: How many of a problem's episodes have been scored.
        correct: How many of those were correct.
        streak: How many of its latest groups in a row were all correct or, if negative, all wrong.
        rng: A generator whose seed follows from the run's seed and its place in the data.
    """

    task: str
    step: int
    problems: Sequence[Problem]
    episodes: Ints
    correct: Ints
    streak: Ints
    rng: np.random.Generator

    @property
    def pass_rate(self) -> Floats:
        """The fraction of each problem's episodes that were correct, or NaN if it has had none."""
        return np.where(self.episodes > 0, self.correct / np.maximum(self.episodes, 1), np.nan)
