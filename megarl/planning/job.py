"""A checked run: the config, with all that was worked out before anything started. Imports no torch."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.core.files import user_path
from megarl.core.records import DataCursor
from megarl.models.kernels import Kernels
from megarl.models.layout import Layout
from megarl.planning.hardware import Machine, server_concurrency, weight_dtype
from megarl.planning.placement import Placement
from megarl.tracking.run_folder import RunFolder


@dataclass(frozen=True)
class OptimizerProgress:
    """Of one model's optimizer."""

    updates: int = 0  # Adam's step count.
    skipped: int = 0  # Non-finite gradients in a row.


@dataclass(frozen=True)
class RunState:
    """Where training stands. With the weights and the optimizers' tensors, it is all that a resume needs."""

    step: int = 0
    progress: dict[str, OptimizerProgress] = field(default_factory=dict)  # Of the policy, and of a critic.
    failed_steps: int = 0  # Steps in a row in which most episodes failed.
    ledger: DataCursor = DataCursor()

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> "RunState":
        ledger = DataCursor(**state["ledger"] | {"pending": tuple(state["ledger"]["pending"])})
        progress = {name: OptimizerProgress(**values) for name, values in state["progress"].items()}
        return replace(cls(**state), ledger=ledger, progress=progress)


@dataclass(frozen=True)
class Resume:
    folder: ModelFolder
    state: RunState
    optimizer_format: str


@dataclass(frozen=True)
class Job:
    config: Config
    model: ModelFolder
    layout: Layout  # Of the trainer. An evaluation has none of its ranks placed.
    kernels: Kernels
    machines: tuple[Machine, ...]
    placement: Placement
    inputs: dict[str, str]  # Fingerprints of the model and the data, by config key.
    fixed_threads: int | None
    resume: Resume | None = None

    @property
    def folder(self) -> RunFolder:
        return RunFolder(user_path(self.config.run.dir))

    @property
    def on_gpu(self) -> bool:
        return bool(self.machines[0].gpus)

    @property
    def state(self) -> RunState:
        return self.resume.state if self.resume else RunState()

    @property
    def dtype(self) -> str:
        return weight_dtype(self.config, self.on_gpu)

    @property
    def engine(self) -> str:
        chosen = self.config.rollout.engine
        return ("sglang" if self.on_gpu else "local") if chosen == "auto" else chosen

    @property
    def deterministic(self) -> bool:
        chosen = self.config.rollout.deterministic
        return not self.on_gpu if chosen == "auto" else chosen

    @property
    def concurrency(self) -> int:
        return server_concurrency(self.config, self.on_gpu)

    def threads(self, processes: int) -> int:
        """For each of `processes` on this machine. In an asynchronous run, ranks and servers get half each."""
        processes *= 2 if self.config.rollout.max_staleness and needs_engines(self.config) else 1
        return self.fixed_threads or max(len(os.sched_getaffinity(0)) // processes, 1)
