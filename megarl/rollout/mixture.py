"""Chooses the prompts of each training step and evaluation from the run's tasks."""

import math
from collections.abc import Sequence

from megarl.core.records import DataCursor, Notice
from megarl.planning.job import Job
from megarl.rollout.task_data import TaskData
from megarl.rollout.tasks import Assignment, TaskSpec


class TaskMixture:
    """Draws training prompts from the tasks in proportion to their weights. Each task has its own data cursor."""

    def __init__(self, job: Job, specs: Sequence[TaskSpec], cursors: Sequence[DataCursor]) -> None:
        tokenizer = job.model.load_tokenizer()
        self.tasks = [TaskData(job, spec, tokenizer, cursor) for spec, cursor in zip(specs, cursors, strict=True)]
        self.steps = _last_step(job, sum(task.remaining for task in self.tasks))

    @property
    def overlong(self) -> int:
        """The number of training prompts that were dropped or cut for their length."""
        return sum(task.train.overlong for task in self.tasks)

    def notices(self) -> list[Notice]:
        """Return what the user should be told about the data before the first step."""
        return [notice for task in self.tasks for notice in task.notices(self.steps)]

    def draw(self, count: int) -> list[Assignment]:
        """Return the next `count` training prompts, or fewer if the last epoch ends."""
        shares = dict.fromkeys(self.tasks, 0)
        for _ in range(count):
            if with_prompts := [task for task in self.tasks if shares[task] < task.remaining]:
                furthest_behind = min(with_prompts, key=lambda t: (t.drawn + shares[t] + 0.5) / t.spec.weight)
                shares[furthest_behind] += 1
        assignments: list[Assignment] = []
        for task, share in shares.items():
            assignments += task.draw(share, first_index=len(assignments))
        return assignments

    def mark_trained(self, assignments: Sequence[Assignment]) -> list[DataCursor]:
        """Record that these prompts have been trained on, and return each task's cursor."""
        return [task.mark_trained(assignments) for task in self.tasks]

    def held_out(self) -> list[Assignment]:
        """Return the prompts of an evaluation, task by task."""
        assignments: list[Assignment] = []
        for task in self.tasks:
            assignments += task.for_evaluation(first_index=len(assignments))
        return assignments


def _last_step(job: Job, remaining_prompts: float) -> int:
    """Return the step at which the run reaches `run.steps` or runs out of prompts."""
    limits = [] if job.config.run.steps is None else [job.config.run.steps]
    if math.isfinite(remaining_prompts):
        limits.append(job.state.step + math.ceil(remaining_prompts / job.config.rollout.prompts))
    return min(limits)
