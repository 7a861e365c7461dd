"""Frozen models that score a rollout's tokens, such as the reference policy of a KL term."""

from torch import Tensor

from megarl.planning.scoring_models import ScoringModelSpec
from megarl.trainer.model_runner import ModelRunner
from megarl.trainer.offload import Offloaded
from megarl.trainer.per_token_store import PerTokenStore
from megarl.trainer.step_data import LocalBatch, StepData


class ScoringModel:
    """A loaded frozen model."""

    def __init__(self, spec: ScoringModelSpec, runner: ModelRunner) -> None:
        self.name, self._runner = spec.name, runner
        weights: list[Tensor] = [parameter for _, parameter in runner.model.parameters()]
        self._offloaded = Offloaded(weights if spec.offload else [])
        self.resident = [] if spec.offload else weights  # What stays on the device between passes.

    def score(self, data: StepData, local: LocalBatch) -> PerTokenStore:
        """Return this model's log-prob of each output token of the rows."""
        with self._offloaded.on_device(changes=False):
            return data.forward(self._runner, local)
