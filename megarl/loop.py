"""The one training loop. Every rank runs it, whichever launcher started them."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from megarl.algorithms.schedule import learning_rate
from megarl.config.show import to_yaml
from megarl.errors import RunError
from megarl.job import Job
from megarl.records import Event, Metrics, Notice, Phase, Rollout, StepDone
from megarl.rollout.source import RolloutSource
from megarl.seeds import derive_seed
from megarl.stop import StopRequest
from megarl.trainer.checkpoint import load_optimizer
from megarl.trainer.collectives import on_lead, together
from megarl.trainer.keeper import Keeper
from megarl.trainer.push import WeightPush
from megarl.trainer.saving import export_hf
from megarl.trainer.trainer import Trainer

if TYPE_CHECKING:  # Replay runs without Ray.
    from megarl.rollout.client import RolloutClient

_FINISH_SECONDS = 10  # After a stop signal, a step whose updates have begun goes on if it needs no longer.
_FAILED_STEPS = 3


class Loop:
    def __init__(
        self,
        job: Job,
        device: torch.device,
        rollouts: RolloutSource,
        servers: "RolloutClient | None",
        stop: StopRequest,
        report: Callable[[Event], None],
    ) -> None:
        self._job, self._rollouts, self._stop, self._report = job, rollouts, stop, report
        opened = together(rollouts.open)
        self._steps, self._state = opened.steps, job.state
        for notice in opened.notices:
            report(notice)
        self._trainer = Trainer(job, device)
        if job.resume:
            load_optimizer(self._trainer, job.resume)
        self._push = servers and WeightPush(job, self._trainer.policy, servers)
        if self._push:
            self._push.push_verified(job.state.step, servers_match=not job.resume and not job.model.is_megatron)
        # Only now, with nothing left to refuse, does the run touch what its folder holds.
        if aside := on_lead(lambda: job.folder.rewind(job.state.step or None, to_yaml(job.config))):
            report(Notice(f"what the folder held past step {job.state.step} is now in {aside}"))
        self._metrics: Metrics = on_lead(lambda: (job.folder.metrics.read() or [{}])[-1])
        self._keeper = Keeper(job, self._trainer, report)

    def run(self) -> None:
        self._evaluate_and_save()
        for step in range(self._state.step + 1, self._steps + 1):
            torch.manual_seed(derive_seed(self._job.config.run.seed, "step", step))
            started = time.monotonic()
            self._enter("rollout")
            rollout = self._wait(partial(self._rollouts.next, step))
            sampled = time.monotonic()
            self._enter("update")
            metrics = self._train(step, rollout)
            trained = time.monotonic()
            if self._push:
                self._push.push(step)
            ended = time.monotonic()
            times = {
                "step": ended - started,
                "rollout": sampled - started,
                "update": trained - sampled,
                "push": ended - trained,
            }
            self._metrics = rollout.metrics | metrics | {f"time/{name}": value for name, value in times.items()}
            on_lead(partial(self._job.folder.metrics.append, step, self._metrics))
            self._report(StepDone(step, self._steps, self._metrics))
            self._check_rewards(rollout)
            self._evaluate_and_save()
        self._enter("export")
        export_hf(self._job, self._trainer.policy, self._job.folder.hf)
        self._report(Notice(f"the trained model is in {self._job.folder.hf}"))

    def _train(self, step: int, rollout: Rollout) -> Metrics:
        optim, state = self._job.config.optim, self._state
        rate = learning_rate(optim, step, self._steps)
        annotated = self._trainer.annotate(rollout)
        self._wait(self._stop.check)
        started, count = time.monotonic(), len(annotated.minibatches)
        for number in range(count):
            if number:
                left = (time.monotonic() - started) / number * (count - number)
                together(self._stop.check if left > _FINISH_SECONDS else lambda: None)
            if self._trainer.update(annotated, number, rate):
                state = replace(state, updates=state.updates + 1, skipped=0)
            elif (state := replace(state, skipped=state.skipped + 1)).skipped >= optim.max_skipped:
                raise RunError(
                    f"The gradient was not finite in {state.skipped} updates in a row, the last in step {step}. "
                    "Look for extreme rewards, or lower optim.lr and resume."
                )
        failed_steps = 0 if count else state.failed_steps + 1
        self._state = replace(state, step=step, ledger=rollout.ledger, failed_steps=failed_steps)
        return annotated.tally.combine() | {"train/lr": rate, "train/updates": state.updates}

    def _check_rewards(self, rollout: Rollout) -> None:
        for warning in rollout.warnings:
            self._report(Notice(warning, warning=True))
        if rollout.warnings and self._state.failed_steps >= min(_FAILED_STEPS, self._steps):
            self._keeper.save(self._state, self._metrics)
            raise RunError(
                f"No episode was scored in {self._state.failed_steps} step(s) in a row: {rollout.warnings[0]}"
            )

    def _evaluate_and_save(self) -> None:
        """Also called at the start, for step 0 or for what a stop left undone."""
        config, step = self._job.config, self._state.step
        is_due = step == self._steps or (config.eval.every and step % config.eval.every == 0)
        if config.data.eval and (is_due if step else config.eval.before) and "eval/accuracy" not in self._metrics:
            self._enter("evaluate")
            scores = self._wait(partial(self._rollouts.evaluate, step))
            self._metrics = self._metrics | scores
            on_lead(lambda: self._job.folder.metrics.extend(step, scores))
            self._report(StepDone(step, self._steps, scores))
        self._enter("save")
        if self._keeper.is_due(step, self._steps, self._metrics):
            self._keeper.save(self._state, self._metrics)
        self._keeper.snapshot_if_due(step)

    def _wait[T](self, action: Callable[[], T]) -> T:
        return self._keeper.saving_if_it_fails(action, self._state, self._metrics)

    def _enter(self, phase: str) -> None:
        self._report(Phase(phase, self._state.step, self._steps))
