"""Turning the `parallel` settings into a layout, or saying why they cannot split the model. Imports no torch."""

import math

from megarl.config.schema import ParallelConfig
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.planning.hardware import FP8_TOKEN_MULTIPLE


def plan_layout(
    config: ParallelConfig,
    model: Architecture,
    ranks: int | None,
    on_gpu: bool,
    fp8: str | None = None,
    beside_experts: bool = False,
) -> Layout:
    """Return the layout that `config` asks for, or raise UserError with the valid values.

    `ranks` is None if the launcher will start as many as the layout needs. `fp8` is the FP8 recipe, if any.
    `beside_experts` says that another model on the same ranks, such as a teacher, has a use for `parallel.ep`.
    """
    check_tensor_parallel("parallel.tp", config.tp, model)
    if linear := model.linear_attention:  # Its context-parallel ranks split the heads too.
        sizes = [size for size in range(1, linear.key_heads + 1) if linear.can_split(config.tp * size)]
        check_size("parallel.cp", config.cp, f"cannot split {linear} further at parallel.tp={config.tp}", sizes)
    stage_layers = _stage_layers(config, len(model.layers))
    if config.ep > 1 and not (model.experts or beside_experts):
        raise UserError(f"parallel.ep={config.ep} needs a model with experts. Set parallel.ep=1.")
    if model.experts and model.experts.count % config.ep:
        choices = [n for n in range(1, model.experts.count + 1) if model.experts.count % n == 0]
        raise _invalid_size("parallel.ep", config.ep, f"must divide {model.experts.count} experts", choices)
    layout = Layout(
        tp=config.tp,
        pp=config.pp,
        cp=config.cp,
        ep=config.ep,
        dp=_data_parallel(config, ranks),
        stage_layers=stage_layers,
        sequence_parallel=_sequence_parallel(config, model, on_gpu),
        shard_multiple=FP8_TOKEN_MULTIPLE[fp8],
    )
    if (layout.ranks // layout.pp) % layout.ep:
        raise UserError(
            f"parallel.ep={config.ep} must divide the {layout.ranks // layout.pp} ranks of a pipeline stage. "
            f"Use a multiple of {config.pp * math.lcm(config.ep, config.tp * config.cp)} ranks."
        )
    return layout


def check_tensor_parallel(key: str, tp: int, model: Architecture) -> None:
    """Raise UserError unless `tp` ranks can split every layer. `key` is the setting that gave `tp`."""

    def fits(size: int) -> bool:
        return all(block.can_split(size) for block in model.distinct_blocks)

    if not fits(tp):
        reason = f"cannot split {' and '.join(map(str, model.distinct_blocks))}"
        most_heads = max(layer.attention.heads for layer in model.layers)
        raise _invalid_size(key, tp, reason, [size for size in range(1, most_heads + 1) if fits(size)])


def check_size(key: str, value: int, reason: str, choices: list[int]) -> None:
    """Raise UserError unless the setting `key` has one of the values in `choices`."""
    if value not in choices:
        raise _invalid_size(key, value, reason, choices)


def _invalid_size(key: str, value: int, reason: str, choices: list[int]) -> UserError:
    closest = min(choices, key=lambda choice: abs(choice - value))
    return UserError(f"{key}={value} {reason}. Valid: {', '.join(map(str, choices))}; the nearest is {closest}.")


def _stage_layers(config: ParallelConfig, layers: int) -> tuple[int, ...]:
    """Return the number of layers in each virtual pipeline stage."""
    stages = config.pp * config.vpp
    if config.vpp > 1 and config.pp == 1:
        raise UserError(f"parallel.vpp={config.vpp} needs a pipeline. Set parallel.pp above 1, or parallel.vpp=1.")
    if stages > layers:
        key, most = ("vpp", layers // config.pp) if config.pp <= layers else ("pp", layers)
        raise UserError(f"{stages} stages are too many for {layers} layers. parallel.{key} can be at most {most}.")
    # The first and last stages also hold the embedding and the head, so spare layers go to the middle.
    spare = [*range(1, stages - 1), 0][: layers % stages]
    even = [layers // stages + (stage in spare) for stage in range(stages)]
    chosen = config.stage_layers or even
    if len(chosen) != stages or sum(chosen) != layers:
        raise UserError(f"parallel.stage_layers must be {stages} counts that add up to {layers}, such as {even}.")
    return tuple(chosen)


def _data_parallel(config: ParallelConfig, ranks: int | None) -> int:
    """Return the data-parallel size: the ranks that are left, or the fewest that expert parallelism needs."""
    replica = config.tp * config.pp * config.cp
    if ranks is None:
        return config.ep // math.gcd(config.ep, config.tp * config.cp) if config.dp == "auto" else config.dp
    if ranks % replica:
        raise UserError(
            f"parallel.tp x parallel.pp x parallel.cp is {replica}, which does not divide the {ranks} trainer "
            f"rank(s). Lower them, or use {max(round(ranks / replica), 1) * replica} ranks."
        )
    if config.dp not in ("auto", ranks // replica):
        raise UserError(f"parallel.dp={config.dp} does not fit {ranks} rank(s). Use {ranks // replica} or auto.")
    return ranks // replica


def _sequence_parallel(config: ParallelConfig, model: Architecture, on_gpu: bool) -> bool:
    is_needed = config.tp > 1 and model.experts is not None
    if config.sequence_parallel == "auto":
        return is_needed or (config.tp > 1 and on_gpu)
    if config.sequence_parallel and config.tp == 1:
        raise UserError("parallel.sequence_parallel splits over parallel.tp, which is 1. Set it to auto.")
    if is_needed and not config.sequence_parallel:
        raise UserError("Experts under parallel.tp need parallel.sequence_parallel. Set it to auto.")
    return config.sequence_parallel
