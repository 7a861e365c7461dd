"""Whatever scores a rollout's tokens without being trained: a reference policy, or a teacher."""

import asyncio
from dataclasses import replace
from typing import Any, Protocol

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from megarl.config.schema import Config
from megarl.core.records import Floats
from megarl.planning.scoring_models import REFERENCE, TEACHER, ScoringModelSpec
from megarl.trainer.collectives import run_on_all_ranks
from megarl.trainer.model_runner import ModelRunner
from megarl.trainer.offload import Offloaded
from megarl.trainer.per_token_store import PerTokenStore, is_last_stage
from megarl.trainer.step_data import LocalBatch, StepData


class ScoringModel(Protocol):
    """Gives log-probs under its `name`. Every rank must make the same calls."""

    name: str
    resident: list[Tensor]  # Its own tensors that stay on the device between passes.

    def score(self, data: StepData, local: LocalBatch) -> PerTokenStore:
        """Return this model's log-prob of each output token of the rows."""


class FrozenModel:
    """A model that is loaded on the trainer's ranks."""

    def __init__(self, spec: ScoringModelSpec, runner: ModelRunner) -> None:
        self.name, self._runner, weights = spec.name, runner, runner.model.tensors()
        self._offloaded = Offloaded(weights if spec.offload else [])
        self.resident = [] if spec.offload else weights

    def score(self, data: StepData, local: LocalBatch) -> PerTokenStore:
        with self._offloaded.on_device(changes=False):
            return data.forward(self._runner, local)


class BaseOfPolicy:
    """The reference of a LoRA run: the policy with its adapters turned off."""

    def __init__(self, policy: ModelRunner) -> None:
        self.name, self.resident = REFERENCE, list[Tensor]()
        self._runner = replace(policy, model=replace(policy.model))  # As another model, it replays no routes.

    def score(self, data: StepData, local: LocalBatch) -> PerTokenStore:
        with self._runner.model.adapters_off():
            return data.forward(self._runner, local)


class ServedTeacher:
    """The teacher at `teacher.url`. The ranks that compute the loss on the same rows each ask for a share of them."""

    def __init__(self, config: Config) -> None:
        self.name, self.resident = TEACHER, list[Tensor]()
        self._url, self._timeout_seconds = str(config.teacher.url), 60 * config.rollout.hang_minutes

    def score(self, data: StepData, local: LocalBatch) -> PerTokenStore:
        from megarl.engines.sglang.teacher import teacher_logprobs  # Nothing else in the trainer needs HTTP.

        group = parallel_state.get_tensor_and_context_parallel_group()
        numbers = list(local.rows)[group.rank() :: group.size()] if is_last_stage() else []

        def ask() -> dict[int, Floats]:
            rows = [local.rows[number] for number in numbers]
            logprobs = asyncio.run(teacher_logprobs(self._url, rows, self._timeout_seconds))
            return dict(zip(numbers, logprobs, strict=True))

        shares: list[Any] = [None] * group.size()
        dist.all_gather_object(shares, run_on_all_ranks(ask), group)
        return PerTokenStore(data.index, local.plan, {row: own for share in shares for row, own in share.items()})
