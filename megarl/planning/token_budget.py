"""The size of micro-batches under `train.max_tokens=auto`: the fastest that fits in memory. Imports no torch."""

from dataclasses import dataclass, replace

from megarl.config.schema import Config
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.models.weight_table import count_parameters
from megarl.planning.activations import activation_bytes
from megarl.planning.batch_shapes import longest_row
from megarl.planning.hardware import Machine, weight_dtype
from megarl.planning.memory import DTYPE_BYTES, USABLE_GPU_FRACTION, distinct_stages, runtime_bytes, update_bytes
from megarl.planning.placement import Placement

_GPU_SIZES = (65536, 49152, 32768, 24576, 16384, 12288, 8192, 6144, 4096, 2048)
_GPU_USUAL_TOKENS = 16384  # More would only balance worse, unless they keep a long prompt's samples together.
_UNESTIMATED_TOKENS = 8192  # The limit for the torch form of linear attention, whose memory the plan does not count.
_CPU_SIZES = (8192, 4096, 2048, 1024, 512)
_USABLE_HOST_FRACTION = 0.7
_CPU_STATE_BYTES = 20  # For each parameter: its weight, gradient and two moments, and an engine's copy.
# A CPU is fastest while a layer's activations stay in its cache, and its matmuls still have enough rows.
_CPU_HIDDEN_VALUES, _CPU_LEAST_TOKENS = 640 * 576, 512


@dataclass(frozen=True)
class TokenBudget:
    """The tokens of a micro-batch, for each context-parallel rank."""

    most: int
    usual: int  # A micro-batch has more than this only to keep together rows that share much.


def token_budget(
    config: Config, model: Architecture, layout: Layout, machine: Machine, placement: Placement
) -> TokenBudget:
    """Return `train.max_tokens`, with `auto` resolved. It depends on the machine's memory, but not on what is free."""
    if (given := config.train.max_tokens) != "auto":
        return TokenBudget(given, given)

    def fits(tokens: int) -> bool:
        # A longer row runs alone whatever the budget is.
        sized, row = with_max_tokens(config, tokens), min(longest_row(config, model), tokens * layout.cp)
        stages = distinct_stages(config, model, layout)
        if machine.gpus:
            peak = max(sum(update_bytes(sized, model, layout, stage, row).values()) for stage in stages)
            return peak + runtime_bytes(placement.is_shared) <= USABLE_GPU_FRACTION * machine.gpu_bytes
        value_bytes = DTYPE_BYTES[weight_dtype(config, False)]
        peak = max(activation_bytes(sized, model, layout, value_bytes, stage, row).training for stage in stages)
        needed = peak * placement.max_ranks_per_node() + _CPU_STATE_BYTES * count_parameters(model)
        return needed <= _USABLE_HOST_FRACTION * machine.host_bytes

    sizes = _gpu_sizes(config, model, layout) if machine.gpus else _CPU_SIZES
    most = next(filter(fits, sizes[:-1]), sizes[-1])
    fastest = _GPU_USUAL_TOKENS if machine.gpus else max(_CPU_HIDDEN_VALUES // model.hidden, _CPU_LEAST_TOKENS)
    return TokenBudget(most, min(fastest, most))


def _gpu_sizes(config: Config, model: Architecture, layout: Layout) -> tuple[int, ...]:
    """Return the sizes that are worth trying on a GPU, the largest first."""
    if model.linear_attention and config.model.linear_attention == "torch":
        limit = _UNESTIMATED_TOKENS
    else:
        limit = max(_GPU_USUAL_TOKENS, 2 * longest_row(config, model) // layout.cp)
    return tuple(size for size in _GPU_SIZES if size <= limit)


def with_max_tokens(config: Config, tokens: int) -> Config:
    """Return the config with a number for `train.max_tokens`, which the estimates of memory need."""
    return replace(config, train=replace(config.train, max_tokens=tokens))
