"""The frozen models of a run. The memory plan counts this list, and the trainer loads it. Imports no torch."""

from dataclasses import dataclass, replace
from functools import cache

from megarl.checkpoint.model_folder import open_architecture
from megarl.config.schema import Config, Fp8Config
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.kernels import Kernels
from megarl.models.layout import Layout
from megarl.planning.hardware import Machine, choose_kernels
from megarl.planning.layout import plan_layout
from megarl.planning.lora import check_lora_layout

REFERENCE, TEACHER = "reference", "teacher"  # Each is also the config section that has its `path`.


@dataclass(frozen=True)
class ScoringModelSpec:
    """A frozen model. It needs the policy's tokenizer and parallel sizes, but not its architecture."""

    name: str  # An objective that lists it in `Needs.fields` gets this model's log-probs.
    architecture: Architecture
    layout: Layout
    offload: bool  # Whether its weights stay in host memory between its passes.
    path: str | None = None  # Its folder or Hugging Face name. With None, it has the weights of model.path.


def scoring_model_specs(config: Config, policy: Architecture, layout: Layout) -> list[ScoringModelSpec]:
    """List the frozen models that a run loads, given the policy's architecture and layout."""
    specs, offloads_reference = [], config.train.offload_reference
    if config.reference.path:
        specs.append(_other_model(REFERENCE, config.reference.path, offloads_reference, config, layout))
    elif config.algorithm.has_reference and not config.lora.rank:
        specs.append(ScoringModelSpec(REFERENCE, policy, layout, offloads_reference))
    if config.teacher.path:
        specs.append(_other_model(TEACHER, config.teacher.path, config.teacher.offload, config, layout))
    return specs


def policy_layout(config: Config, model: Architecture, ranks: int | None, on_gpu: bool) -> Layout:
    """Return the policy's layout, which sets up the process groups for the frozen models too, or raise UserError."""
    layout = plan_layout(config.parallel, model, ranks, on_gpu, config.fp8.recipe, has_frozen_experts(config))
    check_lora_layout(config, model, layout)
    return layout


def has_frozen_experts(config: Config) -> bool:
    """Return whether `teacher.path` or `reference.path` is a model with experts."""
    paths = {"teacher.path": config.teacher.path, "reference.path": config.reference.path}
    return any(_architecture(path, key).experts for key, path in paths.items() if path)


def scoring_kernels(spec: ScoringModelSpec, config: Config, machine: Machine, policy: Kernels) -> Kernels:
    """Return a frozen model's kernels. A copy of the policy has the policy's, so that their KL starts at 0."""
    own = choose_kernels(replace(config, fp8=Fp8Config()), machine, spec.architecture) if spec.path else policy
    return replace(own, fused_accumulation=False)  # It has no gradient buffers to accumulate into.


def _other_model(name: str, path: str, offload: bool, config: Config, policy: Layout) -> ScoringModelSpec:
    model = _architecture(path, f"{name}.path")
    parallel = replace(config.parallel, stage_layers=None)
    parallel.sequence_parallel = policy.sequence_parallel or "auto"
    try:
        layout = plan_layout(parallel, model, policy.ranks, on_gpu=False, beside_experts=True)
    except UserError as error:
        raise UserError(f"{name}.path: the {name} is split over the ranks as the policy is, and {error}") from error
    return ScoringModelSpec(name, model, layout, offload, path)


_architecture = cache(open_architecture)  # The planner asks once for each layout that it tries.
