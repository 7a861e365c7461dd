"""The GPU and host memory that one trainer rank needs, in bytes. Imports no torch.

Throughout, `stage` is a pipeline rank and `row` is the length of the longest row in tokens. `tools/rehearse.py`
checks these figures, as docs/memory.md describes.
"""

from dataclasses import dataclass
from functools import cache

from megarl.config.schema import Config
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.models.lora import Lora, saved_table
from megarl.models.weight_table import EMBEDDING
from megarl.planning.activations import activation_bytes, padding_bytes
from megarl.planning.hardware import wants_rollback_copy, weight_dtype
from megarl.planning.lora import plan_lora
from megarl.planning.placement import Placement
from megarl.planning.push_buffers import buffer_bytes, largest_weights
from megarl.planning.scoring_models import ScoringModelSpec, scoring_model_specs

GIB = 2**30
DTYPE_BYTES = {"float32": 4, "bfloat16": 2}
Bytes = dict[str, int]  # Sizes by the name of the part, as `megarl plan` prints them.
USABLE_GPU_FRACTION = 0.95  # The rest is left for fragmentation.
_RUNTIME_BYTES = 4 * GIB  # A process's CUDA context, NCCL's buffers and workspaces.
_UNEVEN_ROUTING = 1.5  # The assumed tokens of the busiest rank's experts, divided by an even share.


def rank_parameters(model: Architecture, layout: Layout, stage: int, lora: Lora | None = None) -> tuple[int, int]:
    """Return the number of parameters on one rank: those outside the experts, and those of its experts.

    With `lora`, only those that are trained count.
    """
    counts, chunks = _parameter_counts(model, layout.tp, lora), layout.chunk_layers(stage)
    is_last = stage == layout.pp - 1
    has_embedding = stage == 0 or (is_last and model.tied)
    dense = sum(sum(counts.dense[chunk]) for chunk in chunks)
    experts = sum(sum(counts.experts[chunk]) for chunk in chunks)
    return counts.embedding * has_embedding + dense + counts.output * is_last, experts // layout.ep


def state_bytes(model: Architecture, layout: Layout, dtype: str, stage: int, lora: Lora | None = None) -> Bytes:
    """Return the size of one trained model's weights, gradients and optimizer state on a rank.

    The distributed optimizer shards Adam's moments over the replicas, and in bfloat16 also the master weights.
    """
    dense, experts = rank_parameters(model, layout, stage, lora)
    frozen = sum(rank_parameters(model, layout, stage)) if lora else 0
    shard = dense / (layout.dp * layout.cp) + experts / (layout.ranks // layout.pp // layout.ep)
    optimizer = round(shard * (8 if dtype == "float32" else 12))
    return {
        "weights": (frozen + dense + experts) * DTYPE_BYTES[dtype],
        "gradients": (dense + experts) * 4,
        "optimizer": optimizer,
    }


def checkpoint_bytes(config: Config, model: Architecture, layout: Layout, on_gpu: bool) -> int:
    """Return the host copy from which a rank writes a checkpoint: its optimizer shards, and those weights' values."""
    value_bytes = DTYPE_BYTES[weight_dtype(config, on_gpu)]
    optimizers = max(
        sum(learner["optimizer"] for learner in _learners(config, model, layout, stage, on_gpu))
        for stage in range(layout.pp)
    )
    return optimizers + optimizers * value_bytes // (8 if value_bytes == 4 else 12)


def host_bytes(config: Config, model: Architecture, layout: Layout, is_shared: bool, on_gpu: bool = True) -> Bytes:
    """Return the host memory of the rank that needs the most.

    `offloaded` is allocated for the whole run. `rollback` and `checkpoint` come on top of it, and `resuming` is freed
    before those two are allocated.
    """
    train, offloaded, trained = config.train, 0, 0
    frozen_on_host = [spec for spec in scoring_model_specs(config, model, layout) if is_shared or spec.offload]
    for stage in range(layout.pp):
        learners = _learners(config, model, layout, stage, on_gpu)
        weights, optimizers = (sum(learner[part] for learner in learners) for part in ("weights", "optimizer"))
        frozen = sum(_frozen_bytes(config, spec, stage, on_gpu) for spec in frozen_on_host)
        on_host = weights * is_shared + optimizers * (is_shared or train.offload_optimizer) + frozen
        changing = sum(_trained_bytes(config, learner, on_gpu) for learner in learners)
        offloaded, trained = max(offloaded, on_host), max(trained, changing + optimizers)
    rollback = trained * wants_rollback_copy(config, is_shared)
    resuming = 2 * max(largest_weights(model)) * DTYPE_BYTES[weight_dtype(config, on_gpu)]  # A weight and its source.
    checkpoint = checkpoint_bytes(config, model, layout, on_gpu) if config.checkpoint.background else 0
    return {"offloaded": offloaded, "resuming": resuming, "rollback": rollback, "checkpoint": checkpoint}


def trainer_bytes(
    config: Config, model: Architecture, layout: Layout, stage: int, row: int, expert_load: float = 1
) -> Bytes:
    """Return what torch allocates on a rank's GPU at the peak of an update."""
    parts, learners = _state(config, model, layout, stage), _learners(config, model, layout, stage)
    activations = activation_bytes(config, model, layout, _value_bytes(config), stage, row, expert_load)
    parts["activations_estimate"] = peak = activations.training
    # Frozen models run one at a time, and an offloaded one is on the GPU only for its own pass.
    for spec in scoring_model_specs(config, model, layout):
        own_pass = _frozen_bytes(config, spec, stage) * spec.offload + activations.scoring[spec.name]
        parts[spec.name] = parts.get(spec.name, 0) + max(own_pass - peak, 0)
        peak = max(peak, own_pass)
    if config.train.offload_optimizer:  # One optimizer at a time is on the device, and only between passes.
        optimizers = [learner["optimizer"] for learner in learners]
        parts["saved_by_offloading"] = max(max(optimizers) + activations.idle - peak, 0) - sum(optimizers)
    return parts


def update_bytes(config: Config, model: Architecture, layout: Layout, stage: int, row: int) -> Bytes:
    """Return `trainer_bytes`, with an allowance for a rank whose experts get more than their share of tokens."""
    parts = trainer_bytes(config, model, layout, stage, row)
    if model.experts:
        uneven = trainer_bytes(config, model, layout, stage, row, min(_UNEVEN_ROUTING, layout.ep))
        parts["uneven_routing_estimate"] = sum(uneven.values()) - sum(parts.values())
    return parts


def runtime_bytes(is_shared: bool) -> int:
    """Return the allowance for what the processes on a GPU hold outside torch's allocator."""
    return _RUNTIME_BYTES * (1 + is_shared)


def distinct_stages(config: Config, model: Architecture, layout: Layout) -> list[int]:
    """Return the pipeline stages that can need the most memory.

    Of the middle stages with the same layers, the first has the most micro-batches in flight.
    """
    frozen = [(spec.architecture, spec.layout) for spec in scoring_model_specs(config, model, layout)]
    kinds = []
    for stage in range(layout.pp):
        layers = [each.layers[chunk] for each, own in [(model, layout), *frozen] for chunk in own.chunk_layers(stage)]
        kinds.append((stage == 0, stage == layout.pp - 1, layers))
    return sorted({kinds.index(kind) for kind in kinds})


def loading_bytes(config: Config, model: Architecture, layout: Layout, stage: int) -> Bytes:
    """Return the GPU memory at the peak of start-up.

    That is when Megatron copies the last model's weights into one buffer, before that model has an optimizer.
    """
    last = _learners(config, model, layout, stage)[-1]
    state = _state_between_updates(config, model, layout, stage)
    copy = max(_trained_bytes(config, last) - (0 if config.train.offload_optimizer else last["optimizer"]), 0)
    return state | {"second_copy": copy + padding_bytes(config, model, layout, stage)}


def push_bytes(config: Config, model: Architecture, layout: Layout, stage: int, row: int, is_shared: bool) -> Bytes:
    """Return the GPU memory during weight sync, on the rank of the stage that needs the most.

    On a GPU that the servers share, everything but the policy's weights is offloaded by then.
    """
    value_bytes = _value_bytes(config)
    buffers = buffer_bytes(config, model, layout, value_bytes, is_shared)
    state = _state_between_updates(config, model, layout, stage)
    idle = activation_bytes(config, model, layout, value_bytes, stage, row).idle
    return ({"weights": state["weights"]} if is_shared else state) | {"buckets": buffers + idle}


def peak_trainer_bytes(config: Config, model: Architecture, layout: Layout, row: int, placement: Placement) -> int:
    """Return the most that torch allocates on any rank at any time, with even routing."""
    phases = []
    for stage in range(layout.pp):
        phases += [loading_bytes(config, model, layout, stage), trainer_bytes(config, model, layout, stage, row)]
        if placement.servers:
            phases.append(push_bytes(config, model, layout, stage, row, placement.is_shared))
    return max(sum(parts.values()) for parts in phases)


def _value_bytes(config: Config) -> int:
    return DTYPE_BYTES[weight_dtype(config, True)]


def _learners(config: Config, model: Architecture, layout: Layout, stage: int, on_gpu: bool = True) -> list[Bytes]:
    """Return `state_bytes` of the policy, and of the critic if there is one."""
    models = [model, model.as_critic()] if config.algorithm.has_critic else [model]
    dtype, lora = weight_dtype(config, on_gpu), plan_lora(config, model)
    return [state_bytes(each, layout, dtype, stage, lora) for each in models]


def _trained_bytes(config: Config, learner: Bytes, on_gpu: bool = True) -> int:
    """Return the size of those of a learner's weights that are trained. Each has a gradient in float32."""
    return learner["gradients"] // 4 * DTYPE_BYTES[weight_dtype(config, on_gpu)]


def _frozen_bytes(config: Config, spec: ScoringModelSpec, stage: int, on_gpu: bool = True) -> int:
    """Return the size of a frozen model's weights on a rank."""
    return state_bytes(spec.architecture, spec.layout, weight_dtype(config, on_gpu), stage)["weights"]


def _state(config: Config, model: Architecture, layout: Layout, stage: int) -> Bytes:
    """Return the weights, gradients and optimizer state of all models, apart from offloaded frozen models."""
    parts, *critics = _learners(config, model, layout, stage)
    if critics:
        parts["critic"] = sum(critics[0].values())
    resident = [spec for spec in scoring_model_specs(config, model, layout) if not spec.offload]
    return parts | {spec.name: _frozen_bytes(config, spec, stage) for spec in resident}


def _state_between_updates(config: Config, model: Architecture, layout: Layout, stage: int) -> Bytes:
    """Return `_state` without the optimizers that are offloaded between updates."""
    parts = _state(config, model, layout, stage)
    if config.train.offload_optimizer:
        parts["saved_by_offloading"] = -sum(learner["optimizer"] for learner in _learners(config, model, layout, stage))
    return parts


@dataclass
class _ParameterCounts:
    """The parameters of each part of a model, on one tensor-parallel rank."""

    embedding: int
    dense: list[int]  # For each layer, without its experts.
    experts: list[int]  # For each layer, of all its experts.
    output: int  # The final norm and an untied output layer.


@cache
def _parameter_counts(model: Architecture, tp: int, lora: Lora | None) -> _ParameterCounts:
    counts = _ParameterCounts(0, [0] * len(model.layers), [0] * len(model.layers), 0)
    for weight in saved_table(model, lora):
        size = 0 if weight.is_frozen else weight.shard_parameters(tp)
        if weight.layer is not None:
            (counts.dense if weight.expert is None else counts.experts)[weight.layer] += size
        elif weight.name == EMBEDDING:
            counts.embedding += size
        else:
            counts.output += size
    return counts
