"""How an SGLang server splits the model over its GPUs, or why it cannot. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.planning.layout import check_size, check_tensor_parallel

# SGLang's own names for two of the sizes. `rollout.server_args` may give either size by any of them.
SIZE_FLAGS = {
    "ep": ("ep_size", "ep", "expert_parallel_size"),
    "attention_dp": ("attn_dp_size", "attention_data_parallel_size"),
}
# With these values of `moe_a2a_backend`, SGLang spreads the experts over all of a server's GPUs, whatever `ep_size` is.
ALL_TO_ALL_BACKENDS = (
    "deepep", "deepep_v2", "mooncake", "nixl", "mori", "pplx", "flashinfer", "flashinfer_megamoe", "megamoe",
    "ascend_fuseep",
)  # fmt: skip
# With any of these flags, a GPU may hold other experts than its own consecutive share.
EXPERT_PLACEMENT_FLAGS = (
    "enable_eplb", "init_expert_location", "ep_num_redundant_experts", "elastic_ep_backend", "moe_dp_size",
    "moe_data_parallel_size", "dwdp_size",
)  # fmt: skip


@dataclass(frozen=True)
class ServerLayout:
    """A server's `tp` GPUs form `ep` groups for the experts, and `attention_dp` groups for attention."""

    tp: int
    ep: int = 1
    attention_dp: int = 1

    @property
    def attention_tp(self) -> int:
        """The GPUs of one attention rank, which has its own requests and its own KV cache."""
        return self.tp // self.attention_dp

    @property
    def expert_tp(self) -> int:
        """The GPUs that split each expert."""
        return self.tp // self.ep

    def __str__(self) -> str:
        sizes = {"ep": self.ep, "attention_dp": self.attention_dp}
        return " ".join([f"rollout.tp={self.tp}", *(f"rollout.{key}={n}" for key, n in sizes.items() if n > 1)])


def server_layout(config: Config) -> ServerLayout:
    """Return the sizes that the servers will have, or raise UserError if they do not go together."""
    rollout, flags = config.rollout, named_flags(config.rollout.server_args)
    sizes = {"ep": rollout.ep, "attention_dp": rollout.attention_dp}
    for key, names in SIZE_FLAGS.items():
        for name in names:
            size = integer_flag(flags, name, sizes[key])
            if size < 1 or sizes[key] not in (1, size):
                raise UserError(f"rollout.server_args.{name} contradicts rollout.{key}={sizes[key]}. Remove it.")
            sizes[key] = size
    if (backend := flags.get("moe_a2a_backend")) in ALL_TO_ALL_BACKENDS:
        if rollout.ep not in (1, rollout.tp):
            raise UserError(
                f"rollout.server_args.moe_a2a_backend={backend} spreads the experts over all of a server's GPUs. "
                f"Set rollout.ep={rollout.tp}."
            )
        sizes["ep"] = rollout.tp
    for key, size in sizes.items():
        check_size(f"rollout.{key}", size, f"must divide rollout.tp={rollout.tp}", divisors(rollout.tp))
    return ServerLayout(rollout.tp, **sizes)


def check_server_layout(config: Config, model: Architecture, on_gpu: bool) -> None:
    """Raise UserError unless SGLang can split the model as the config asks."""
    layout, experts = server_layout(config), model.experts
    # SGLang's dense Llama and Qwen2 ignore attention DP. For any dense model, smaller servers do the same job.
    for key in SIZE_FLAGS:
        if (size := getattr(config.rollout, key)) > 1 and not experts:
            raise UserError(f"rollout.{key}={size} needs a model with experts. Set rollout.{key}=1.")
    sizes = divisors(layout.tp)
    if layout.attention_dp == 1:
        check_tensor_parallel("rollout.tp", layout.tp, model)
    else:
        for layer in model.distinct_layers:
            reason = f"leaves {layout.attention_tp} GPUs to an attention rank, which cannot split {layer.attention}"
            valid = [size for size in sizes if layer.attention.can_split(layout.tp // size)]
            check_size("rollout.attention_dp", layout.attention_dp, reason, valid)
    if experts:
        # On a CPU, SGLang pads the experts until they can be split.
        valid = [n for n in sizes if experts.count % n == 0 and not (on_gpu and experts.ffn % (layout.tp // n))]
        valid = [n for n in valid if layout.tp // n <= experts.count]
        reason = f"cannot split {experts.count} {experts} over rollout.tp={layout.tp} GPUs"
        if not valid:
            raise UserError(f"SGLang {reason}. Change rollout.tp.")
        check_size("rollout.ep", layout.ep, reason, valid)


def keeps_experts_in_order(config: Config) -> bool:
    """Return whether each group of a server's GPUs holds one consecutive share of the experts, and no other."""
    flags = named_flags(config.rollout.server_args)
    return not any(flags.get(name) for name in EXPERT_PLACEMENT_FLAGS)


def divisors(number: int) -> list[int]:
    """Return the divisors of `number`, from 1 up."""
    return [size for size in range(1, number + 1) if number % size == 0]


def flag_name(name: str) -> str:
    """Return an SGLang flag in the form that `server_args` uses: `--tp-size` becomes `tp_size`."""
    return name.lstrip("-").replace("-", "_")


def named_flags(server_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's flags by their `flag_name`."""
    return {flag_name(name): value for name, value in server_args.items()}


def integer_flag(flags: Mapping[str, Any], name: str, default: int) -> int:
    """Return a flag if it spells an integer, and otherwise `default`. SGLang's own parser checks other values."""
    text = str(flags.get(name))
    return int(text) if text.removeprefix("-").isdecimal() else default
