"""Logging steps and evaluations, and ending a run whose episodes keep failing."""

from megarl.core.errors import RunError
from megarl.core.records import Metrics, Notice, Rollout, StepDone
from megarl.loop.progress import Progress
from megarl.planning.job import Job
from megarl.rollout.group_metadata import constant_groups
from megarl.rollout.sources.interface import Evaluation
from megarl.trainer.collectives import run_on_all_ranks, run_on_rank_zero
from megarl.trainer.efficiency import efficiency

_MAX_FAILED_STEPS = 3  # The run ends after this many steps in a row in which most episodes failed.


class RunLog:
    """Writes the last finished step's metrics to metrics.jsonl and the launcher. Every rank makes the same calls."""

    def __init__(self, job: Job, progress: Progress) -> None:
        self._job, self._progress, self._file = job, progress, job.folder.metrics

    def step(self, rollout: Rollout, metrics: Metrics) -> None:
        """Log a step's training metrics and timings, together with those of its rollout and its throughput."""
        progress, index = self._progress, rollout.index
        line = rollout.metrics | metrics
        line["rollout/rows"] = len(index)
        if self._job.config.algorithm.uses_rewards:
            line["reward/constant_groups"] = constant_groups(index)
        line |= efficiency(self._job, index, line)
        run_on_rank_zero(lambda: self._file.append(progress.step, line))
        progress.report(StepDone(progress.step, progress.total_steps, line))

    def check_failed_episodes(self, rollout: Rollout) -> None:
        """Warn of a rollout's failed episodes, and raise if most have failed for several steps in a row."""
        if rollout.failure:
            self._progress.report(Notice(f"episodes failed: {rollout.failure}", warning=True))
        failed_steps = self._progress.state.failed_steps
        if failed_steps >= min(_MAX_FAILED_STEPS, self._progress.total_steps):
            _raise_on_all_ranks(f"Most episodes failed in {failed_steps} step(s) in a row: {rollout.failure}")

    def has_evaluation(self, step: int) -> bool:
        """Return whether metrics.jsonl already holds an evaluation of this step."""
        return bool(run_on_rank_zero(lambda: self._file.line(step)).keys() & {"eval/accuracy", "eval/loss"})

    def evaluation(self, evaluation: Evaluation) -> None:
        """Add an evaluation to the step's line, or raise if it has no scores."""
        progress = self._progress
        if not evaluation.has_scores:  # Nothing is logged, so that the resumed run evaluates this step again.
            _raise_on_all_ranks(
                f"Every held-out episode failed at step {progress.step}: {evaluation.failure}\n"
                "Once that is fixed, the same command evaluates this step again and continues."
            )
        run_on_rank_zero(lambda: self._file.extend(progress.step, evaluation.metrics))
        progress.report(StepDone(progress.step, progress.total_steps, evaluation.metrics))
        if evaluation.failure:
            progress.report(Notice(f"held-out episodes failed: {evaluation.failure}", warning=True))


def _raise_on_all_ranks(message: str) -> None:
    """Raise an error that every rank has found, in the form that lets the run save a checkpoint first."""

    def fail() -> None:
        raise RunError(message)

    run_on_all_ranks(fail)
