"""The coordinator's sampling: it has prompts played, and joins the groups that come back into a rollout.

It works from summaries and object-store references. Tokens reach it in two cases: `GroupMetadata` holds each group's
common prompt, and it fetches the few groups that it writes to samples/. It also copies a JSONL rollout's bytes.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

import ray

from megarl.core.errors import RunError
from megarl.core.files import explain_write_error
from megarl.core.records import Group, Metrics, RolloutIndex
from megarl.core.seeds import seeded_order
from megarl.core.task_state import TaskState
from megarl.planning.job import Job
from megarl.rollout.dispatch import Dispatcher
from megarl.rollout.group_metadata import build_index
from megarl.rollout.metrics import Outcome, evaluation_metrics, most_common_failure, training_metrics
from megarl.rollout.mixture import TaskMixture
from megarl.rollout.partial_rollouts import PartialRollouts
from megarl.rollout.sample_choice import choose_samples
from megarl.rollout.saving import save_rollout
from megarl.rollout.sources.interface import Evaluation
from megarl.rollout.summaries import GroupSummary
from megarl.rollout.tasks import Assignment
from megarl.rollout.worker import WorkerHandle
from megarl.tracking.samples import write_samples


@dataclass(frozen=True)
class StoredRollout:
    """A `Rollout` as the coordinator sends it to the ranks, with its rows still in Ray's object store."""

    index: RolloutIndex
    tasks: dict[str, TaskState]
    metrics: Metrics
    failure: str


@dataclass
class _SampledStep:
    # Each prompt, with whether each scored episode of its primary group was correct.
    played: list[tuple[Assignment, list[bool]]] = field(default_factory=list)
    sampled: list[GroupSummary] = field(default_factory=list)
    trained: list[GroupSummary] = field(default_factory=list)  # The sampled groups that are kept for training.


class StepSampler:
    """Samples training steps, possibly ahead of the trainer, and evaluations."""

    def __init__(self, job: Job, mixture: TaskMixture, workers: list[WorkerHandle]) -> None:
        self._job, self._mixture, self._workers = job, mixture, workers
        self._dispatcher, rollout = Dispatcher.for_job(job, workers), job.config.rollout
        # On shared devices nothing samples while the trainer runs, so staleness is spent on partial rollouts.
        is_partial = job.placement.is_shared and rollout.max_staleness
        self._partial = PartialRollouts(rollout, mixture, self._dispatcher) if is_partial else None
        self._steps_ahead = 0 if is_partial else rollout.max_staleness
        self._groups: list[ray.ObjectRef[Group]] = []  # Those of the newest rollout, by the index's group number.
        self._in_flight: dict[int, asyncio.Future[_SampledStep]] = {}  # By step.
        self._next_step = job.state.step + 1

    def sample_ahead(self, version: int) -> None:
        """Start sampling every step that weights of `version` are recent enough for.

        Step n trains the weights of version n - 1, and its tokens may be `rollout.max_staleness` versions older.
        """
        last_step = min(version + 1 + self._steps_ahead, self._mixture.steps)
        while self._next_step <= last_step:
            self._in_flight[self._next_step] = asyncio.ensure_future(self._sample_step(self._next_step))
            self._next_step += 1

    async def rollout(self, step: int) -> StoredRollout:
        """Wait for a step that `sample_ahead` has started, write its samples, and return its rollout."""
        config = self._job.config
        done = await self._in_flight.pop(step)
        tasks = self._mixture.mark_trained(done.played)  # The prompts of later steps stay pending.
        trained = done.trained
        if config.rollout.shuffle_groups:
            trained = [trained[n] for n in seeded_order(len(trained), config.run.seed, "groups", step)]
        self._groups = [summary.stored for summary in trained]
        await self._save(step, done.sampled, trained)
        index = build_index([summary.metadata for summary in trained if summary.metadata])
        metrics = await self._metrics(step, done.sampled, trained)
        if config.tasks:
            drawn = Counter(assignment.task_name for assignment, _ in done.played)
            metrics |= {f"task/{name}/prompts": drawn[name] for name, task in tasks.items() if task.weight}
        return StoredRollout(index, tasks, metrics, most_common_failure(_outcomes(done.sampled)))

    def groups(self, numbers: list[int]) -> "list[ray.ObjectRef[Group]]":
        """Return references to some groups of the newest rollout.

        A rank asks only for its own, since Ray tracks every process that holds a reference.
        """
        return [self._groups[number] for number in numbers]

    async def evaluate(self) -> Evaluation:
        """Sample the held-out problems, and return their metrics."""
        outcomes = _outcomes(_primary_first(await self._play(self._mixture.held_out())))
        has_scores = any(outcome.score.reward is not None for outcome in outcomes if not outcome.kind)
        return Evaluation(evaluation_metrics(outcomes), most_common_failure(outcomes), has_scores)

    async def held_out_groups(self) -> "list[tuple[str, list[ray.ObjectRef[Group]]]]":
        """Sample the held-out problems, and return the task of each, with references to its groups."""
        played = zip(assignments := self._mixture.held_out(), await self._play(assignments), strict=True)
        return [(assignment.task_name, [summary.stored for summary in groups]) for assignment, groups in played]

    async def _sample_step(self, number: int) -> _SampledStep:
        """Sample one step. Dynamic sampling draws a new prompt for each group that is not informative."""
        rollout, step = self._job.config.rollout, _SampledStep()
        for _ in range(1 + rollout.dynamic_rounds):
            count = rollout.prompts - len(step.trained)
            if self._partial:
                assignments, by_prompt = await self._partial.take(count, number)
            else:
                assignments = self._mixture.draw(count, number)
                by_prompt = await self._play(assignments)
            summaries = _primary_first(by_prompt)
            for assignment, (primary, *_) in zip(assignments, by_prompt, strict=True):
                scores = (outcome.score for outcome in primary.outcomes)
                step.played.append((assignment, [score.correct for score in scores if score.reward is not None]))
            step.sampled += summaries
            step.trained += [s for s in summaries if s.metadata and (s.is_informative or not rollout.dynamic_rounds)]
            if len(step.trained) >= rollout.prompts:
                break
        return step

    async def _play(self, assignments: list[Assignment]) -> list[list[GroupSummary]]:
        """Return the groups of each prompt, in the prompts' order."""
        return await asyncio.gather(*self._dispatcher.play(assignments))

    async def _metrics(self, step: int, sampled: list[GroupSummary], trained: list[GroupSummary]) -> Metrics:
        rollout = self._job.config.rollout
        metrics = training_metrics(_outcomes(sampled)) | {"data/overlong": self._mixture.overlong}
        metrics |= self._mixture.curriculum_metrics()
        busy_seconds = await asyncio.gather(*(worker.pop_busy_seconds.remote() for worker in self._workers))
        metrics["time/generating"] = max(busy_seconds)
        for name in dict.fromkeys(name for summary in sampled for name in summary.counts):
            metrics[f"env/{name}"] = sum(summary.counts.get(name, 0) for summary in sampled)
        if rollout.dynamic_rounds:
            metrics["rollout/replaced"] = len(sampled) - len(trained)
        if rollout.max_staleness and (versions := sum((summary.versions for summary in trained), Counter[int]())):
            mean = sum(version * tokens for version, tokens in versions.items()) / versions.total()
            metrics |= {"rollout/staleness": step - 1 - mean, "rollout/max_staleness": step - 1 - min(versions)}
        return metrics

    async def _save(self, step: int, sampled: list[GroupSummary], trained: list[GroupSummary]) -> None:
        """Write a few of the groups to samples/ and, with `run.save_rollouts`, the trained to rollouts/."""
        folder, run = self._job.folder, self._job.config.run
        chosen = [summary.stored for summary in choose_samples(sampled, step)]
        try:
            write_samples(folder.samples / folder.rollout(step).name, await asyncio.gather(*chosen))
            if run.save_rollouts:
                await save_rollout(folder.rollout(step, run.rollout_format), trained, step - 1, self._workers)
        except OSError as error:  # A worker's arrives inside one of Ray's errors.
            raise RunError(explain_write_error(folder.path, getattr(error, "cause", error))) from error


def _primary_first(by_prompt: list[list[GroupSummary]]) -> list[GroupSummary]:
    """Return every prompt's primary group, and then the follow-up groups, such as critiques."""
    return [groups[0] for groups in by_prompt] + [group for groups in by_prompt for group in groups[1:]]


def _outcomes(summaries: list[GroupSummary]) -> list[Outcome]:
    return [outcome for summary in summaries for outcome in summary.outcomes]
