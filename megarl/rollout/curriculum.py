"""Keeps each training problem's pass rate, and skips or chooses problems by it."""

from collections.abc import Sequence

import numpy as np

from megarl.config.tasks import TaskSpec
from megarl.core.errors import RunError, UserError
from megarl.core.plugins import load_plugin
from megarl.core.records import Metrics, Problem
from megarl.core.seeds import derive_seed
from megarl.core.task_state import HISTORY, Candidates, TaskState
from megarl.core.tracebacks import errors_attributed_to


class Curriculum:
    """The history of one task's problems."""

    def __init__(self, spec: TaskSpec, problems: Sequence[Problem], state: TaskState) -> None:
        self._spec, self._config, self._problems = spec, spec.config.curriculum, problems
        self.history = np.zeros(len(problems), HISTORY) if state.history is None else state.history.copy()
        if len(self.history) != len(problems):
            raise UserError(
                f"The run was trained on {len(self.history)} problems, and these settings give {len(problems)}. "
                "Restore them, or start a new run.dir with model.path set to the checkpoint."
            )
        self._choose = self._config.choose and load_plugin("curriculum.choose", self._config.choose)

    def record(self, number: int, correct: Sequence[bool]) -> None:
        """Add one group of a problem. `correct` has an entry for each episode that did not fail."""
        if correct:
            entry, direction = self.history[number], 1 if all(correct) else 0 if any(correct) else -1
            entry["episodes"] += len(correct)
            entry["correct"] += sum(correct)
            entry["streak"] = direction + (entry["streak"] if entry["streak"] * direction > 0 else 0)

    def skips(self, number: int, position: int) -> bool:
        """Return whether the problem is left out at this position of the task's stream."""
        streak = self.history["streak"][number]
        if abs(streak) < self._config.patience or ("solved" if streak > 0 else "unsolved") not in self._config.skip:
            return False
        return self._seed(position) / 2**63 >= self._config.retry

    def choose(self, positions: list[int], step: int) -> list[int]:
        """Return the numbers of the problems that the plug-in chooses for these positions."""
        assert self._choose
        history, setting, count = self.history.view(), self._spec.key("curriculum.choose"), len(positions)
        history.flags.writeable = False
        columns = history["episodes"], history["correct"], history["streak"]
        rng = np.random.default_rng(self._seed(positions[0]))
        with errors_attributed_to(setting):
            chosen = np.asarray(self._choose(Candidates(self._spec.name, step, self._problems, *columns, rng), count))
        if (
            chosen.shape != (count,)
            or chosen.dtype.kind not in "iu"
            or not 0 <= min(chosen) <= max(chosen) < len(history)
        ):
            raise RunError(
                f"{setting} must return {count} whole numbers from 0 to {len(history) - 1}, not {str(chosen)[:200]}."
            )
        return [*map(int, chosen)]

    def metrics(self) -> Metrics:
        """Return the fractions of the problems that are solved, unsolved and not yet seen."""
        streak, patience = self.history["streak"], self._config.patience
        kinds = {"solved": streak >= patience, "unsolved": streak <= -patience, "unseen": self.history["episodes"] == 0}
        return {f"curriculum/{name}": float(members.mean()) for name, members in kinds.items()}

    def _seed(self, position: int) -> int:
        return derive_seed(self._spec.config.run.seed, "curriculum", self._spec.name, position)
