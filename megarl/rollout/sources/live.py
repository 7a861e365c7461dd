"""A rank's side of the coordinator. Ranks wait here, on Ray, where no collective can time out."""

import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
from ray.exceptions import ObjectLostError, RayActorError, RayError, RaySystemError, RayTaskError

from megarl.core.errors import MegarlError, ProcessDied, RunError
from megarl.core.records import Rollout, Row
from megarl.core.system.stop import StopRequest
from megarl.rollout.sources.interface import Evaluation, SourceInfo

_SHOWN_LINES = 12


def ray_result(reference: Any) -> Any:
    """Return `ray.get`'s result. Our own errors are raised as they were, and any other becomes a RunError."""
    try:
        return ray.get(reference)
    except RaySystemError:
        raise  # Ray wraps what a signal handler raises in it.
    except RayError as error:
        cause = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, MegarlError):
            raise cause from None
        if isinstance(cause, RayActorError | ObjectLostError):
            advice = "memory running out is the usual cause"
            raise ProcessDied(f"A process of the run died; {advice}. Ray says:\n{cause}") from error
        traceback.print_exc()
        end = "\n".join(str(error).splitlines()[-_SHOWN_LINES:])
        raise RunError(f"The coordinator or a rollout worker failed:\n{end}") from error


class RolloutClient:
    def __init__(self, coordinator: Any, stop: StopRequest) -> None:
        self._coordinator, self._stop = coordinator, stop
        self._workers: list[Any] = []

    def open(self) -> SourceInfo:
        opened: SourceInfo = self.result(self.ask("open"))
        self._workers = self.result(self.ask("workers"))
        return opened

    def wait_for_servers(self) -> None:
        self._unless_stopped(self.ask("wait_for_servers"))

    def vacate(self) -> None:
        """Asks the workers themselves, since the coordinator may be dead. A dead worker's server has ended with it."""
        calls = [worker.vacate.remote() for worker in self._workers]
        ray.wait(calls, num_returns=len(calls))

    def next(self, step: int) -> Rollout:
        stored = self._unless_stopped(self.ask("rollout", step))
        group_of = stored.index.group
        first_row = np.searchsorted(group_of, group_of)  # A group's rows are consecutive.

        def fetch(numbers: Sequence[int]) -> list[Row]:
            wanted = sorted({group_of[number] for number in numbers})
            groups = ray_result([stored.groups[group] for group in wanted])
            rows = {number: group.rows for number, group in zip(wanted, groups, strict=True)}
            return [rows[group_of[number]][number - first_row[number]] for number in numbers]

        return Rollout(stored.index, fetch, True, stored.ledger, stored.metrics, stored.failure)

    def evaluate(self, step: int) -> Evaluation:
        evaluation: Evaluation = self._unless_stopped(self.ask("evaluate", step))
        return evaluation

    def ask(self, method: str, *arguments: Any) -> Any:
        return getattr(self._coordinator, method).remote(*arguments)

    def result(self, reference: Any) -> Any:
        return ray_result(reference)

    def raise_if_failed(self, reference: Any) -> None:
        if ray.wait([reference], timeout=0.01)[0]:
            self.result(reference)

    def _unless_stopped(self, reference: Any) -> Any:
        while not ray.wait([reference], timeout=0.2)[0] and not self._stop.is_set:
            pass
        if self._stop.is_set:
            self.ask("abandon")  # Wakes the ranks that the signal did not reach.
        self._stop.check()
        return self.result(reference)
