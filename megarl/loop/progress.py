"""How far a run has come, and what it is doing now."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megarl.core.records import Event, Phase, Rollout
from megarl.planning.job import RunState
from megarl.trainer.learner import Learner


@dataclass
class Progress:
    """The state after the last finished step, which is what a checkpoint records."""

    state: RunState
    total_steps: int
    report: Callable[[Event], None]

    @property
    def step(self) -> int:
        """The last finished step, or 0 before the first."""
        return self.state.step

    def enter(self, phase: str) -> None:
        """Tell the launcher which phase the run is in."""
        self.report(Phase(phase, self.step, self.total_steps))

    def finish_step(self, rollout: Rollout, learners: Sequence[Learner]) -> None:
        """Advance by one step, once all the updates on its rollout are done."""
        mostly_failed = rollout.metrics.get("reward/failed", 0) > 0.5
        self.state = RunState(
            step=self.step + 1,
            progress={learner.name: learner.progress for learner in learners},
            failed_steps=self.state.failed_steps + 1 if mostly_failed else 0,
            cursor=rollout.cursor,
            tasks=rollout.tasks,
        )
