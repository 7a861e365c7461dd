"""Writes and reads each problem's history in a checkpoint. Imports no torch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from megarl.core.task_state import TaskState

PASS_RATES = "pass_rates"  # A folder with a NumPy file for each task.


def write_pass_rates(checkpoint: Path, tasks: Mapping[str, TaskState]) -> None:
    for name, task in tasks.items():
        if task.history is not None:
            (checkpoint / PASS_RATES).mkdir(exist_ok=True)
            np.save(_file(checkpoint, name), task.history)


def with_pass_rates(checkpoint: Path, tasks: Mapping[str, TaskState]) -> dict[str, TaskState]:
    """Return the tasks of a checkpoint's manifest with their histories. Those of earlier formats have none."""
    return {
        name: replace(task, history=np.load(path)) if (path := _file(checkpoint, name)).exists() else task
        for name, task in tasks.items()
    }


def _file(checkpoint: Path, task: str) -> Path:
    return checkpoint / PASS_RATES / (f"task-{task}.npy" if task else "data.npy")
