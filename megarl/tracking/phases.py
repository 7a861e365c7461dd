"""Splitting each step's time into parts that do not overlap, so that they can be stacked.

The loop runs its four phases one after another, within `time/step`. `time/packing` lies within `time/update`.
`time/generating` is no part of the split: it is an engine's time, and can overlap any phase of this step or the last.
"""

import numpy as np

from megarl.core.records import Floats, Metrics
from megarl.tracking.plots import Series

PHASE_METRICS = ("time/rollout", "time/handover", "time/packing", "time/update", "time/push")


def seconds_by_phase(lines: list[Metrics]) -> dict[str, Series]:
    """Return each part's seconds at the steps that have `time/step`. The parts add up to it."""
    timed = [line for line in lines if line.get("time/step") is not None]
    if not timed:
        return {}

    def column(name: str) -> Floats:
        return np.array([line.get(name) or 0 for line in timed], float)

    rollout, handover, packing, update, push = (column(name).clip(min=0) for name in PHASE_METRICS)
    packing = np.minimum(packing, update)
    parts = {"rollout": rollout, "handover": handover, "packing": packing, "rest of update": update - packing}
    parts["push"] = push
    parts["other"] = (column("time/step") - sum(parts.values())).clip(min=0)
    return {name: Series(column("step"), seconds) for name, seconds in parts.items()}
