"""The one training loop. Every rank runs it, whichever launcher started them."""

import time
from collections.abc import Callable
from functools import partial

import torch

from megarl.core.errors import MegarlError, RunError, ServerLost
from megarl.core.records import Event, Metrics, Notice, Phase, Rollout, StepDone
from megarl.core.seeds import derive_seed
from megarl.core.system.stop import StopRequest
from megarl.planning.job import Job, RunState
from megarl.rollout.group_metadata import constant_groups
from megarl.rollout.sources.interface import Evaluation, RolloutSource
from megarl.tracking.stopwatch import Stopwatch
from megarl.trainer.checkpointing.manager import CheckpointManager
from megarl.trainer.checkpointing.rollback import Rollback
from megarl.trainer.checkpointing.save_load import load_optimizers
from megarl.trainer.collectives import failure_of, run_on_all_ranks, run_on_rank_zero
from megarl.trainer.efficiency import efficiency, profiled
from megarl.trainer.trainer import Trainer
from megarl.weight_sync.sync import WeightSync

_FINISH_SECONDS = 10  # After a stop signal, a step that has changed the weights goes on if it needs no longer.
_FAILED_STEPS = 3


class Loop:
    def __init__(
        self,
        job: Job,
        device: torch.device,
        rollouts: RolloutSource,
        stop: StopRequest,
        report: Callable[[Event], None],
    ) -> None:
        self._job, self._rollouts, self._stop, self._report = job, rollouts, stop, report
        opened = run_on_all_ranks(rollouts.open)
        self._steps, self._state = opened.steps, job.state
        for notice in opened.notices:
            report(notice)
        self._servers = WeightSync(job, rollouts.engines)
        self._trainer = Trainer(job, device)
        if job.resume:
            load_optimizers(self._trainer, job.resume)
        self._servers.attach(self._trainer.policy.model, self._trainer, device)
        self._keeper = CheckpointManager(job, self._trainer, self._servers.activate_trainer, report)
        self._keeper.begin(self._steps)  # Only now, with nothing left to refuse, does the run touch its folder.
        self._rollback, self._is_mid_step = Rollback(job, self._trainer), False
        if self._rollback.warning:
            report(Notice(self._rollback.warning, warning=True))

    def run(self) -> None:
        try:
            self._run_steps()
        except MegarlError as error:
            if error.is_on_all_ranks:
                self._save_finished_step(error)
            raise

    def _run_steps(self) -> None:
        last_line = run_on_rank_zero(lambda: self._job.folder.metrics.line(self._state.step))
        self._evaluate_and_save(is_evaluated="eval/accuracy" in last_line)  # Step 0, or what a stop left undone.
        for step in range(self._state.step + 1, self._steps + 1):
            torch.manual_seed(derive_seed(self._job.config.run.seed, "step", step))
            clock = Stopwatch(self._enter)
            with clock.phase("rollout"):
                rollout = self._serving(partial(self._rollouts.next, step))
            with clock.phase("handover"):
                self._servers.activate_trainer()
            with clock.phase("update"), profiled(self._job, step):
                metrics = self._train(step, rollout)
            with clock.phase("push"):
                failure = failure_of(self._stop.check) or failure_of(
                    partial(self._replacing_lost, partial(self._servers.push, step))
                )
            metrics = rollout.metrics | metrics | clock.metrics() | {"rollout/restarts": self._servers.restarts}
            metrics |= {"rollout/rows": len(rollout.index), "reward/constant_groups": constant_groups(rollout.index)}
            metrics |= efficiency(self._job, rollout.index, metrics)
            run_on_rank_zero(partial(self._job.folder.metrics.append, step, metrics))
            self._report(StepDone(step, self._steps, metrics))
            if failure:
                raise failure
            run_on_all_ranks(partial(self._check_rewards, rollout))
            self._evaluate_and_save(is_evaluated=False)
        self._enter("export")
        self._keeper.export_final(self._state.step)
        self._report(Notice(f"the trained model is in {self._job.folder.hf}"))

    def _train(self, step: int, rollout: Rollout) -> Metrics:
        pause = partial(self._pause, may_stop=True)
        work = self._trainer.annotate(rollout, step, self._steps, pause)
        if len(work.updates) > 1:
            self._rollback.remember()
        started = time.monotonic()
        for done, update in enumerate(work.updates, 1):
            update(pause)
            self._is_mid_step = True
            # Half a step cannot be saved, so a stop now either waits for its end or gives it up.
            seconds_left = (time.monotonic() - started) / done * (len(work.updates) - done)
            pause = partial(self._pause, may_stop=seconds_left > _FINISH_SECONDS)
        progress = {learner.name: learner.progress for learner in self._trainer.learners}
        failed_steps = self._state.failed_steps + 1 if rollout.metrics["reward/failed"] > 0.5 else 0
        self._state, self._is_mid_step = RunState(step, progress, failed_steps, rollout.cursor), False
        return work.metrics()

    def _serving[T](self, request: Callable[[], T]) -> T:
        def attempt() -> T:
            self._servers.activate_engines()
            return run_on_all_ranks(request)

        return run_on_all_ranks(partial(self._replacing_lost, attempt))

    def _replacing_lost[T](self, action: Callable[[], T]) -> T:
        restarts = 0
        while True:
            try:
                return action()
            except ServerLost as error:
                if (restarts := restarts + 1) > self._job.config.rollout.max_restarts:
                    raise RunError(f"{error}\nNo more are started in this step; see rollout.max_restarts.") from error
                self._report(Notice(f"starting another server. {error}", warning=True))
                self._servers.replace_lost_engines()

    def _pause(self, may_stop: bool) -> None:
        self._enter("update")  # Tells the launcher that the ranks are not stuck.
        run_on_all_ranks(self._stop.check if may_stop else lambda: None)

    def _check_rewards(self, rollout: Rollout) -> None:
        if rollout.failure:
            self._report(Notice(f"episodes failed: {rollout.failure}", warning=True))
        if (failed := self._state.failed_steps) >= min(_FAILED_STEPS, self._steps):
            raise RunError(f"Most episodes failed in {failed} step(s) in a row: {rollout.failure}")

    def _evaluate_and_save(self, is_evaluated: bool) -> None:
        config, step = self._job.config, self._state.step
        is_due = step == self._steps or (config.eval.every and step % config.eval.every == 0)
        if config.data.eval and (is_due if step else config.eval.before) and not is_evaluated:
            self._evaluate(step)
        self._enter("save")
        self._keeper.save_if_due(self._state, self._steps)

    def _evaluate(self, step: int) -> None:
        self._enter("evaluate")
        evaluation = self._serving(partial(self._rollouts.evaluate, step))
        # Before anything is logged, so that the resumed run evaluates this step again.
        run_on_all_ranks(partial(_check_evaluation, evaluation, step))
        run_on_rank_zero(lambda: self._job.folder.metrics.extend(step, evaluation.metrics))
        self._report(StepDone(step, self._steps, evaluation.metrics))
        if evaluation.failure:
            self._report(Notice(f"held-out episodes failed: {evaluation.failure}", warning=True))

    def _save_finished_step(self, cause: MegarlError) -> None:
        step = self._state.step
        if self._is_mid_step and not self._rollback.is_possible:
            text = f"step {step + 1} has changed the weights, so nothing is saved; see checkpoint.rollback"
            self._report(Notice(text, warning=True))
            return
        self._enter("save")
        try:
            if self._is_mid_step:
                self._rollback.restore()
            self._servers.release_for_last_save()
            self._keeper.save(self._state)
        except MegarlError as error:
            raise RunError(f"{cause}\nSaving step {step} then failed too: {error}") from cause

    def _enter(self, phase: str) -> None:
        self._report(Phase(phase, self._state.step, self._steps))


def _check_evaluation(evaluation: Evaluation, step: int) -> None:
    if not evaluation.has_scores:
        raise RunError(
            f"Every held-out episode failed at step {step}: {evaluation.failure}\n"
            "Once that is mended, the same command evaluates this step again and goes on."
        )
