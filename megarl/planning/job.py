"""A validated run: its config, with everything that was decided before it started. Imports no torch."""

import os
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.core.files import user_path
from megarl.core.records import DataCursor
from megarl.core.task_state import TaskState
from megarl.models.kernels import Kernels
from megarl.models.layout import Layout
from megarl.models.lora import Lora
from megarl.planning.hardware import Machine, server_concurrency, weight_dtype
from megarl.planning.lora import plan_lora, why_merged
from megarl.planning.placement import Placement
from megarl.planning.token_budget import TokenBudget, token_budget
from megarl.tracking.run_folder import RunFolder

_TASK_KEYS = ("weight", "counted", "data_id")


@dataclass(frozen=True)
class OptimizerProgress:
    """The step counters of one model's optimizer."""

    updates: int = 0  # Adam's step count.
    skipped: int = 0  # Consecutive updates that were skipped for a non-finite gradient.


@dataclass(frozen=True)
class RunState:
    """How far training has come. Resuming needs only this, the weights and the optimizer state."""

    step: int = 0
    progress: dict[str, OptimizerProgress] = field(default_factory=dict)  # By model: "policy" and "critic".
    failed_steps: int = 0  # Consecutive steps in which most episodes failed.
    cursor: DataCursor = DataCursor()  # The position in `data.train`.
    tasks: dict[str, TaskState] = field(default_factory=dict)  # By name. Only a run that samples has any.

    @property
    def task_states(self) -> dict[str, TaskState]:
        """Each task's state, also from a checkpoint that has only a cursor."""
        return self.tasks or ({"": TaskState(self.cursor)} if self.cursor.issued else {})

    def to_json(self) -> dict[str, Any]:
        """Return the state as a checkpoint's manifest stores it. That format calls the cursor `ledger`."""
        state = asdict(replace(self, tasks={}))
        state["ledger"] = state.pop("cursor")
        for name, task in self.tasks.items():  # The histories have files of their own.
            state["tasks"][name] = {"ledger": asdict(task.cursor)} | {key: getattr(task, key) for key in _TASK_KEYS}
        if not self.tasks:
            del state["tasks"]
        return state

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> "RunState":
        """Read what `to_json` wrote."""

        def cursor(stored: dict[str, Any]) -> DataCursor:
            return DataCursor(stored["issued"], tuple(stored["pending"]), stored.get("problems"))

        tasks = {
            name: TaskState(cursor(task["ledger"]), **{key: task[key] for key in _TASK_KEYS})
            for name, task in state.get("tasks", {}).items()
        }
        progress = {name: OptimizerProgress(**values) for name, values in state["progress"].items()}
        counters = {key: value for key, value in state.items() if key not in ("ledger", "progress", "tasks")}
        return cls(progress=progress, cursor=cursor(state["ledger"]), tasks=tasks, **counters)


@dataclass(frozen=True)
class Resume:
    """The checkpoint that a run resumes from."""

    folder: ModelFolder
    state: RunState
    optimizer_format: str
    is_branch: bool = False  # It belongs to another run, which `run.branch_from` names.


@dataclass(frozen=True)
class Job:
    """Everything that a trainer rank or a rollout worker needs to know about the run."""

    config: Config
    model: ModelFolder
    layout: Layout  # The trainer's. In an evaluation, `placement` has no ranks for it.
    kernels: Kernels
    machines: tuple[Machine, ...]
    placement: Placement
    inputs: dict[str, str]  # Fingerprints of the model and the data, by config key.
    fixed_threads: int | None  # CPU threads for each process, if the user has set a number.
    resume: Resume | None = None
    frozen_models: dict[str, ModelFolder] = field(default_factory=dict)  # `teacher.path` and `reference.path`.

    @property
    def lora(self) -> Lora | None:
        """The adapters that are trained or, in an evaluation, those of model.path."""
        if not self.placement.ranks:
            return self.model.adapter.lora if self.model.adapter else None
        return plan_lora(self.config, self.model.architecture)

    @property
    def why_merged(self) -> str:
        """Why the engines get the adapters merged into the weights, or "" if they do not."""
        if not (self.placement.servers and (lora := self.lora)):
            return ""
        return why_merged(self.config, self.model.architecture, lora, self.engine)

    @property
    def served_lora(self) -> Lora | None:
        """The adapters that the engines hold beside their base model, or None if they hold whole weights."""
        return self.lora if self.placement.servers and not self.why_merged else None

    @property
    def served_base(self) -> ModelFolder:
        """The base model as engines that hold adapters load it. `launch.served_base` makes any copy."""
        if (base := self.model.base).is_servable:
            return base
        return ModelFolder(self.folder.served_base.resolve(), base.architecture, is_megatron=False)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(user_path(self.config.run.dir))

    @property
    def on_gpu(self) -> bool:
        return bool(self.machines[0].gpus)

    @property
    def state(self) -> RunState:
        """The state that training starts from."""
        return self.resume.state if self.resume else RunState()

    @property
    def dtype(self) -> str:
        """`model.dtype`, with `auto` resolved."""
        return weight_dtype(self.config, self.on_gpu)

    @cached_property
    def token_budget(self) -> TokenBudget:
        """`train.max_tokens`, with `auto` resolved for the machine that has the least memory."""
        smallest = min(self.machines, key=lambda machine: (machine.gpu_bytes, machine.host_bytes))
        return token_budget(self.config, self.model.architecture, self.layout, smallest, self.placement)

    @property
    def loss_temperature(self) -> float:
        """What the trainer divides the logits by."""
        return 1.0 if self.config.algorithm.is_supervised else self.config.rollout.temperature

    @property
    def engine(self) -> str:
        """`rollout.engine`, with `auto` resolved."""
        chosen = self.config.rollout.engine
        return ("sglang" if self.on_gpu else "local") if chosen == "auto" else chosen

    @property
    def deterministic(self) -> bool:
        """`rollout.deterministic`, with `auto` resolved."""
        chosen = self.config.rollout.deterministic
        return not self.on_gpu if chosen == "auto" else chosen

    @property
    def concurrency(self) -> int:
        """`rollout.concurrency`, with `auto` resolved."""
        return server_concurrency(self.config, self.on_gpu)

    def threads(self, processes: int) -> int:
        """Return the CPU threads for each of `processes` on this machine.

        Where the trainer ranks and the servers run at the same time, each get half of the cores.
        """
        overlaps = self.config.rollout.max_staleness and needs_engines(self.config) and not self.placement.is_shared
        processes *= 2 if overlaps else 1
        return self.fixed_threads or max(len(os.sched_getaffinity(0)) // processes, 1)
