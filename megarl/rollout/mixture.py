"""Chooses the prompts of each training step and evaluation from the run's tasks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from megarl.config.tasks import task_specs
from megarl.core.records import Metrics, Notice
from megarl.core.task_state import TaskState
from megarl.planning.job import Job
from megarl.rollout.task_data import TaskData
from megarl.rollout.tasks import Assignment


class TaskMixture:
    """Draws training prompts from the tasks in proportion to their weights. Each task has its own data cursor."""

    def __init__(self, job: Job, states: Mapping[str, TaskState]) -> None:
        tokenizer, self.tasks = job.model.load_tokenizer(), list[TaskData]()
        for spec in task_specs(job.config):
            with spec.named_in_errors():
                self.tasks.append(TaskData(job, spec, tokenizer, states.get(spec.name, TaskState())))
        self._training = {task.spec.name: task for task in self.tasks if task.spec.weight}
        weights = {name: task.spec.weight for name, task in self._training.items()}
        total = sum(Fraction(str(weight)) for weight in weights.values())
        self._shares = {name: Fraction(str(weight)) / total for name, weight in weights.items()}
        # A task that is behind under new weights must not take whole steps to catch up.
        are_same = weights == {name: state.weight for name, state in states.items() if state.weight}
        self._trained = {name: states[name].counted if are_same else 0 for name in weights}
        self._drawn = dict(self._trained)  # Pending prompts are drawn again.
        self._paused = {name: replace(state, weight=0) for name, state in states.items() if name not in weights}
        self._is_mixed = bool(job.config.tasks)
        # Counted from where the weights last changed, so that it does not depend on where the run was resumed.
        needed = [(task.remaining + self._trained[name]) / self._shares[name] for name, task in self._training.items()]
        self.steps = _last_step(job, max(max(needed, default=0) - sum(self._trained.values()), 0))

    @property
    def overlong(self) -> int:
        """The number of training prompts that were dropped or cut for their length."""
        return sum(task.train.overlong for task in self.tasks)

    def notices(self) -> list[Notice]:
        """Return what the user should be told about the data before the first step."""
        return [replace(n, text=task.spec.labelled(n.text)) for task in self.tasks for n in task.notices(self.steps)]

    def draw(self, count: int, step: int) -> list[Assignment]:
        """Return the next `count` training prompts, or fewer if the last epoch of a run without `tasks` ends."""
        if not self._is_mixed:
            return self.tasks[0].draw(count, step)
        order = []
        for _ in range(count):
            order.append(next_task(self._shares, self._drawn))
            self._drawn[order[-1]] += 1
        drawn = {name: iter(task.draw(order.count(name), step)) for name, task in self._training.items()}
        mixed = (next(drawn[name]) for name in order)  # Interleaved, so that every mini-batch has the mixture.
        return [replace(each, prompt=replace(each.prompt, index=index)) for index, each in enumerate(mixed)]

    def mark_trained(self, played: Sequence[tuple[Assignment, list[bool]]]) -> dict[str, TaskState]:
        """Record these prompts, each with whether its scored episodes were correct. Return each task's state."""
        states = dict(self._paused)
        for name, task in self._training.items():
            own = [(assignment, correct) for assignment, correct in played if assignment.task_name == name]
            self._trained[name] += len(own)
            states[name] = replace(task.mark_trained(own), counted=self._trained[name])
        return states

    def curriculum_metrics(self) -> Metrics:
        """Return the metrics of each task that has a curriculum."""
        return {
            f"task/{name}/{metric}" if name else metric: value
            for name, task in self._training.items()
            if task.spec.config.curriculum.is_set
            for metric, value in task.curriculum.metrics().items()
        }

    def held_out(self) -> list[Assignment]:
        """Return the prompts of an evaluation, task by task."""
        assignments: list[Assignment] = []
        for task in self.tasks:
            assignments += task.for_evaluation(first_index=len(assignments))
        return assignments


def next_task(shares: Mapping[str, Fraction], drawn: Mapping[str, int]) -> str:
    """Return the task of the next prompt, by Tijdeman's rule for the chairman assignment problem (1980).

    After any number of prompts, each of n tasks is then within 1 - 1 / (2n - 2) prompts of its share.
    """
    total, margin = sum(drawn.values()) + 1, Fraction(1, max(2 * len(shares) - 2, 1))
    behind = [name for name, share in shares.items() if share * total - drawn[name] >= margin]
    return min(behind, key=lambda name: (drawn[name] + 1 - margin) / shares[name])


def _last_step(job: Job, remaining_prompts: float | Fraction) -> int:
    """Return the step at which the run reaches `run.steps`, or every task has been through its epochs."""
    limits = [] if job.config.run.steps is None else [job.config.run.steps]
    if math.isfinite(remaining_prompts):
        limits.append(job.state.step + math.ceil(remaining_prompts / job.config.rollout.prompts))
    return min(limits)
