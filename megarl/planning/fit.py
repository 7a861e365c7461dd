"""Checks before a run that the hardware can hold the model, and split it as asked."""

from megarl.config.row_sources import needs_engines
from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.models.architecture import Architecture
from megarl.models.layout import Layout
from megarl.planning.fp8 import check_fp8_rollout
from megarl.planning.hardware import Machine, weight_dtype
from megarl.planning.lora import plan_lora
from megarl.planning.memory import GIB, host_bytes, state_bytes
from megarl.planning.server_layout import check_server_layout, named_flags, server_layout
from megarl.planning.server_weights import server_weight_bytes

USABLE_HOST_FRACTION = 0.8
_OFFLOADING_FLAGS = ("cpu_offload_gb", "offload_group_size", "kt_weight_path")  # SGLang then keeps weights on the host.
_BACKENDS_WITHOUT_ROUTES = ("flashinfer_trtllm", "flashinfer_mxfp4", "triton_kernel")


def check_servers(config: Config, model: Architecture, machine: Machine) -> None:
    """Raise UserError unless the servers can split the model as asked, and a GPU can hold its part of the weights."""
    check_server_split(config, model, machine)
    if not machine.gpus or named_flags(config.rollout.server_args).keys() & _OFFLOADING_FLAGS:
        return
    layout = server_layout(config)
    if (size := server_weight_bytes(config, model, layout)) > machine.gpu_bytes:
        raise UserError(
            f"At {layout}, a server's weights take {size / GIB:.0f} GiB of a GPU that has "
            f"{machine.gpu_bytes / GIB:.0f}. `megarl plan` lists the servers that fit."
        )


def check_server_split(config: Config, model: Architecture, machine: Machine) -> None:
    """Raise UserError unless the servers can split the model over `rollout.tp` GPUs, and run it in FP8 if asked."""
    check_server_layout(config, model, bool(machine.gpus))
    backend = named_flags(config.rollout.server_args).get("moe_runner_backend")
    if config.train.routing_replay and model.experts and backend in _BACKENDS_WITHOUT_ROUTES:
        raise UserError(
            f"rollout.server_args.moe_runner_backend={backend} does not report the experts that it chooses. Remove it, "
            "or set train.routing_replay=false."
        )
    if config.fp8.rollout:
        check_fp8_rollout(config, machine, model)


def check_memory(config: Config, model: Architecture, layout: Layout, machine: Machine, ranks_on_node: int) -> None:
    """Raise UserError if the trainer's state, even without activations, exceeds a GPU's or a node's memory."""
    dtype, lora = weight_dtype(config, bool(machine.gpus)), plan_lora(config, model)
    needed = max(sum(state_bytes(model, layout, dtype, stage, lora).values()) for stage in range(layout.pp))
    if machine.gpus and needed > machine.gpu_bytes:
        raise UserError(
            f"At {layout}, weights, gradients and the optimizer take {needed / GIB:.0f} GiB of a GPU that has "
            f"{machine.gpu_bytes / GIB:.0f}. `megarl plan` lists the layouts that fit."
        )
    _check_host(config, model, layout, machine, ranks_on_node)


def _check_host(config: Config, model: Architecture, layout: Layout, machine: Machine, ranks_on_node: int) -> None:
    rollout, on_gpu, available = config.rollout, bool(machine.gpus), USABLE_HOST_FRACTION * machine.host_bytes
    is_shared = needs_engines(config) and (config.cluster.colocate if on_gpu else rollout.push == "shared_memory")
    host = {name: size * ranks_on_node for name, size in host_bytes(config, model, layout, is_shared, on_gpu).items()}
    offloaded, spare = host["offloaded"], f"of host memory on a node, which can spare {available / GIB:.0f}"
    if offloaded > available:
        fix = "set cluster.colocate=false" if is_shared and on_gpu else "offload less"
        raise UserError(f"The trainer's offloaded state needs {offloaded / GIB:.0f} GiB {spare}. Add nodes, or {fix}.")
    beside = f", with {offloaded / GIB:.0f} GiB that are offloaded," if offloaded else ""
    if config.checkpoint.rollback is True and (needed := offloaded + host["rollback"]) > available:
        raise UserError(
            f"The copy for rolling back a failed step{beside} would need {needed / GIB:.0f} GiB {spare}. "
            "Set checkpoint.rollback=false."
        )
    needed = offloaded + host["checkpoint"] + host["rollback"] * (config.checkpoint.rollback is True)
    if config.checkpoint.background is True and needed > available:
        raise UserError(
            f"Saving in the background would bring the trainer to {needed / GIB:.0f} GiB {spare}. "
            "Set checkpoint.background=false."
        )
