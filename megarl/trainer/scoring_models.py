"""Frozen models that score a rollout's tokens, such as the reference policy of a KL term."""

from dataclasses import dataclass

from torch import Tensor

from megarl.checkpoint.model_folder import ModelFolder
from megarl.config.methods import Needs
from megarl.models.layout import Layout
from megarl.planning.job import Job
from megarl.trainer.model_runner import ModelRunner
from megarl.trainer.offload import Offloaded
from megarl.trainer.per_token_store import PerTokenStore
from megarl.trainer.step_data import LocalBatch, StepData

REFERENCE = "reference"


@dataclass(frozen=True)
class ScoringModelSpec:
    """A frozen model to load. It needs the policy's tokenizer and parallel sizes, but not its architecture."""

    name: str  # An objective that lists it in `Needs.fields` gets this model's log-probs.
    folder: ModelFolder
    layout: Layout
    offload: bool  # Whether its weights stay in host memory between its passes.


def scoring_model_specs(job: Job, needs: Needs) -> list[ScoringModelSpec]:
    """List the frozen models that a run needs."""
    if not needs.reference:
        return []
    return [ScoringModelSpec(REFERENCE, job.model, job.layout, job.config.train.offload_reference)]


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
