"""The source that samples from the policy: a trainer rank's client of the coordinator.

A rollout can take an hour. Ranks therefore wait for it here, on Ray, and not in a collective, which would time out.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from megarl.core.records import Rollout, Row
from megarl.core.system.stop import StopRequest
from megarl.core.task_state import TaskState
from megarl.rollout.engine_pool import RayEnginePool, result_unless_stopped
from megarl.rollout.ray_calls import ray_result
from megarl.rollout.sources.interface import Evaluation, SourceInfo

if TYPE_CHECKING:
    from megarl.rollout.coordinator import CoordinatorHandle


class LiveSource:
    """Implements `RolloutSource` by asking the coordinator."""

    def __init__(self, coordinator: "CoordinatorHandle", stop: StopRequest) -> None:
        self._coordinator, self._stop = coordinator, stop
        self.engines = RayEnginePool(coordinator, stop)

    def open(self) -> SourceInfo:
        info = ray_result(self._coordinator.open.remote())
        self.engines.find_workers()
        return info

    def next(self, step: int) -> Rollout:
        stored = result_unless_stopped(self._coordinator.rollout.remote(step), self._coordinator, self._stop)
        group_of = stored.index.group
        first_row = np.searchsorted(group_of, group_of)  # A group's rows are consecutive.

        def fetch(numbers: Sequence[int]) -> list[Row]:
            wanted = sorted({int(group_of[number]) for number in numbers})
            groups = ray_result(ray_result(self._coordinator.groups.remote(wanted))) if wanted else []
            rows = {number: group.rows for number, group in zip(wanted, groups, strict=True)}
            return [rows[group_of[number]][number - first_row[number]] for number in numbers]

        cursor = stored.tasks.get("", TaskState()).cursor
        return Rollout(stored.index, fetch, True, cursor, stored.metrics, stored.failure, stored.tasks)

    def evaluate(self, step: int) -> Evaluation:
        return result_unless_stopped(self._coordinator.evaluate.remote(step), self._coordinator, self._stop)
