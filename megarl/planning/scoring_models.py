"""The frozen models of a run. The memory plan counts this list, and the trainer loads it. Imports no torch."""

from dataclasses import dataclass

from megarl.config.schema import Config
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout

REFERENCE = "reference"


@dataclass(frozen=True)
class ScoringModelSpec:
    """A frozen model. It needs the policy's tokenizer and parallel sizes, but not its architecture."""

    name: str  # An objective that lists it in `Needs.fields` gets this model's log-probs.
    architecture: Architecture
    layout: Layout
    offload: bool  # Whether its weights stay in host memory between its passes.
    path: str | None = None  # Its folder or Hugging Face name. With None, it has the weights of model.path.


def scoring_model_specs(config: Config, policy: Architecture, layout: Layout) -> list[ScoringModelSpec]:
    """List the frozen models that a run needs, given the policy's architecture and layout."""
    if not config.algorithm.has_reference:
        return []
    return [ScoringModelSpec(REFERENCE, policy, layout, config.train.offload_reference)]
