"""The bytes that one rank needs. The rehearsal checks them, as docs/memory.md describes. Imports no torch."""

import math
from functools import cache

from megarl.config.schema import Config
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.models.weight_table import EMBEDDING, Weight, count_parameters, weight_table
from megarl.planning.activations import activation_bytes, padding_bytes
from megarl.planning.hardware import wants_rollback_copy, weight_dtype
from megarl.planning.placement import Placement

GIB = 2**30
WIDTH = {"float32": 4, "bfloat16": 2}
Bytes = dict[str, int]
_UNEVEN_ROUTING = 1.5  # What the busiest rank's experts are taken to get, over an even share.


def rank_parameters(model: Architecture, layout: Layout, stage: int) -> tuple[int, int]:
    """Those outside the experts and those of experts, on one rank of a pipeline stage."""
    first, layer, experts, last = _sizes(model, layout.tp)
    layers, is_last = sum(layout.stage_layers[stage :: layout.pp]), stage == layout.pp - 1
    has_embedding = stage == 0 or (is_last and model.tied)
    return first * has_embedding + layer * layers + last * is_last, experts * layers // layout.ep


def state_bytes(model: Architecture, layout: Layout, dtype: str, stage: int) -> Bytes:
    """Replicas divide the optimizer's moments and, below float32, its master weights."""
    dense, experts = rank_parameters(model, layout, stage)
    share = dense / (layout.dp * layout.cp) + experts / (layout.ranks // layout.pp // layout.ep)
    optimizer = round(share * (8 if dtype == "float32" else 12))
    return {"weights": (dense + experts) * WIDTH[dtype], "gradients": (dense + experts) * 4, "optimizer": optimizer}


def resharding_bytes(config: Config, model: Architecture, layout: Layout) -> int:
    """To load a reshardable optimizer, every replica holds its part of the model's state whole, on the host."""
    if config.checkpoint.optimizer_format != "reshardable":
        return 0
    return 12 * max(sum(rank_parameters(model, layout, stage)) for stage in range(layout.pp))


def host_bytes(config: Config, model: Architecture, layout: Layout, is_shared: bool, on_gpu: bool = True) -> Bytes:
    """Of the rank that needs most. What is offloaded stays allocated, and either of the others comes on top."""
    train, offloaded, trained = config.train, 0, 0
    for stage in range(layout.pp):
        learners = _learners(config, model, layout, stage, on_gpu)
        weights, optimizers = (sum(learner[part] for learner in learners) for part in ("weights", "optimizer"))
        reference = learners[0]["weights"] * (_has_reference(config) and (is_shared or train.offload_reference))
        away = weights * is_shared + optimizers * (is_shared or train.offload_optimizer) + reference
        offloaded, trained = max(offloaded, away), max(trained, weights + optimizers)
    rollback = trained * wants_rollback_copy(config, is_shared)
    return {"offloaded": offloaded, "resuming": resharding_bytes(config, model, layout), "rollback": rollback}


def trainer_bytes(
    config: Config, model: Architecture, layout: Layout, stage: int, row: int, expert_load: float = 1
) -> Bytes:
    """What torch allocates on a GPU of this pipeline stage at a step's peak, for rows of up to `row` tokens."""
    parts, learners = _state(config, model, layout, stage), _learners(config, model, layout, stage)
    activations = activation_bytes(config, model, layout, _width(config), stage, row, expert_load)
    parts["activations_estimate"] = peak = activations.training
    if _has_reference(config) and config.train.offload_reference:  # It is back only for its own pass.
        peak = max(peak, parts["weights"] + activations.scoring)
        parts["reference"] = peak - activations.training
    if config.train.offload_optimizer:  # One optimizer at a time is on the device, and only between passes.
        optimizers = [learner["optimizer"] for learner in learners]
        parts["saved_by_offloading"] = max(max(optimizers) + activations.idle - peak, 0) - sum(optimizers)
    return parts


def uneven_routing_bytes(config: Config, model: Architecture, layout: Layout, stage: int, row: int) -> int:
    """An allowance on top of `trainer_bytes`, for a rank whose experts are in demand."""
    loads = min(_UNEVEN_ROUTING, layout.ep), 1
    uneven, even = (sum(trainer_bytes(config, model, layout, stage, row, load).values()) for load in loads)
    return uneven - even


def loading_bytes(config: Config, model: Architecture, layout: Layout, stage: int) -> Bytes:
    """Megatron copies the last model's weights into one buffer, before that model has an optimizer."""
    last = _learners(config, model, layout, stage)[-1]
    resting = _resting(config, model, layout, stage)
    copy = max(last["weights"] - (0 if config.train.offload_optimizer else last["optimizer"]), 0)
    return resting | {"second_copy": copy + padding_bytes(config, model, layout, stage)}


def push_bytes(config: Config, model: Architecture, layout: Layout, stage: int, row: int, is_shared: bool) -> Bytes:
    """The trainer's side of a push, on the rank that gathers. On a shared GPU, only the policy's weights stay."""
    width, (embedding, projection) = _width(config), _largest_weights(model)
    bucket = min(max(projection * width, int(config.rollout.bucket_mb * 2**20)), count_parameters(model) * width)
    # The largest tensor's bucket, and before that its shards and its whole. Beside it are an ordinary bucket's
    # tensors, their flat copy, and the bucket before.
    buckets = embedding * width * (3 if layout.tp > 1 else 1) + 3 * bucket
    quantizing = 4 * 4 * projection * config.fp8.rollout  # Four float32 copies of one weight.
    state = _resting(config, model, layout, stage)
    idle = activation_bytes(config, model, layout, width, stage, row).idle
    return ({"weights": state["weights"]} if is_shared else state) | {"buckets": buckets + quantizing + idle}


def peak_trainer_bytes(config: Config, model: Architecture, layout: Layout, row: int, placement: Placement) -> int:
    """The most that torch allocates in any rank at any time, with even routing."""
    phases = []
    for stage in range(layout.pp):
        phases += [loading_bytes(config, model, layout, stage), trainer_bytes(config, model, layout, stage, row)]
        if placement.servers:
            phases.append(push_bytes(config, model, layout, stage, row, placement.is_shared))
    return max(sum(parts.values()) for parts in phases)


def _width(config: Config) -> int:
    return WIDTH[weight_dtype(config, True)]


def _has_reference(config: Config) -> bool:
    return config.algorithm.has_reference


def _learners(config: Config, model: Architecture, layout: Layout, stage: int, on_gpu: bool = True) -> list[Bytes]:
    """The policy's state, and a critic's."""
    models = [model, model.as_critic()] if config.algorithm.has_critic else [model]
    return [state_bytes(each, layout, weight_dtype(config, on_gpu), stage) for each in models]


def _state(config: Config, model: Architecture, layout: Layout, stage: int) -> Bytes:
    parts, *critics = _learners(config, model, layout, stage)
    if critics:
        parts["critic"] = sum(critics[0].values())
    if _has_reference(config) and not config.train.offload_reference:
        parts["reference"] = parts["weights"]
    return parts


def _resting(config: Config, model: Architecture, layout: Layout, stage: int) -> Bytes:
    """The state that is on the GPU between updates."""
    parts = _state(config, model, layout, stage)
    if config.train.offload_optimizer:
        parts["saved_by_offloading"] = -sum(learner["optimizer"] for learner in _learners(config, model, layout, stage))
    return parts


@cache
def _largest_weights(model: Architecture) -> tuple[int, int]:
    """The embedding's parameters, and those of a layer's largest weight."""
    table = weight_table(model)
    return math.prod(table[0].shape), max(math.prod(weight.shape) for weight in table if weight.layer == 0)


@cache
def _sizes(model: Architecture, tp: int) -> tuple[int, int, int, int]:
    """The embedding, a layer without its experts, all of a layer's experts, and what follows the last layer."""

    def shard(weight: Weight) -> int:
        whole, length = math.prod(weight.shape), weight.shape[weight.dim]
        return whole if weight.split == "none" else whole // length * math.ceil(length / tp)

    table = weight_table(model)
    return (
        shard(table[0]),
        sum(shard(weight) for weight in table if weight.layer == 0 and weight.expert is None),
        sum(shard(weight) for weight in table if weight.layer == 0 and weight.expert is not None),
        sum(shard(weight) for weight in table if weight.layer is None and weight.name != EMBEDDING),
    )
