"""A machine's hardware, and the kernels and `auto` settings that follow from it. Imports no torch."""

from dataclasses import dataclass

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.core.system.network import LOOPBACK
from megarl.models.architecture import Architecture
from megarl.models.kernels import Kernels

FP8_RECIPES = ("delayed", "tensorwise", "blockwise", "mxfp8")
# Each shard of a packed micro-batch must be a multiple of this many tokens. Blockwise all-gathers blocks of 128.
FP8_TOKEN_MULTIPLE = {None: 1, "delayed": 16, "tensorwise": 16, "blockwise": 128, "mxfp8": 32}
# The logits that the uncompiled head works on at once. A CPU's temporaries then stay in its cache.
HEAD_BLOCK_ELEMENTS = {"cpu": 2**19, "cuda": 2**25}
_NO_TE = "Transformer Engine, which is not installed. Use the Docker image, or `make install-te`"


@dataclass(frozen=True)
class Machine:
    """One node's hardware and optional libraries. The defaults describe a machine without GPUs."""

    address: str = LOOPBACK  # The IP address at which other nodes reach it.
    gpus: tuple[str, ...] = ()  # As CUDA_VISIBLE_DEVICES names them on that node.
    gpu_name: str = ""
    gpu_bytes: int = 0  # The memory of one GPU.
    capability: tuple[int, int] = (0, 0)  # CUDA compute capability.
    host_bytes: int = 0
    has_te: bool = False
    has_apex: bool = False
    has_fla: bool = False


def fp8_recipes(capability: tuple[int, int]) -> list[str]:
    """Return the FP8 recipes that Transformer Engine supports at a compute capability."""
    supported = capability >= (8, 9), capability >= (8, 9), capability >= (9, 0), (10, 0) <= capability < (12, 0)
    return [recipe for recipe, is_supported in zip(FP8_RECIPES, supported, strict=True) if is_supported]


def weight_dtype(config: Config, on_gpu: bool) -> str:
    """Return `model.dtype`, with `auto` resolved."""
    return ("bfloat16" if on_gpu else "float32") if config.model.dtype == "auto" else config.model.dtype


def server_concurrency(config: Config, on_gpu: bool) -> int:
    """Return `rollout.concurrency`, with `auto` resolved."""
    return (1024 if on_gpu else 128) if config.rollout.concurrency == "auto" else config.rollout.concurrency


def head_chunk(config: Config, on_gpu: bool) -> int:
    """Return `train.head_chunk`, with `auto` resolved.

    Each chunk reads the whole output weight and adds to its gradient, so on a GPU small chunks are memory-bound.
    """
    return (4096 if on_gpu else 512) if config.train.head_chunk == "auto" else config.train.head_chunk


def offloads_whole_state(config: Config, is_shared: bool) -> bool:
    """Return whether the offloaded copy on the host still holds the previous step during an update.

    It does not with `train.offload_optimizer`, which overwrites that copy after each optimizer step.
    """
    return is_shared and not config.train.offload_optimizer


def wants_rollback_copy(config: Config, is_shared: bool) -> bool:
    """Return whether rolling back an unfinished step needs an extra host copy of the weights and optimizer state."""
    algorithm = config.algorithm
    passes_twice = algorithm.may_pass_twice or config.train.passes > 1
    has_several_updates = bool(config.train.minibatch_rows) or algorithm.has_critic or passes_twice
    return bool(config.checkpoint.rollback) and has_several_updates and not offloads_whole_state(config, is_shared)


def choose_kernels(config: Config, machine: Machine, model: Architecture) -> Kernels:
    """Return the fastest kernels that the config and the machine allow, or raise UserError if they conflict.

    Megatron itself would silently train in full precision where FP8 is not available.
    """
    on_gpu, fp8, layers = bool(machine.gpus), config.fp8, config.model.layers
    is_bf16 = weight_dtype(config, on_gpu) == "bfloat16"
    if needs_te := (f"fp8.recipe={fp8.recipe}" if fp8.recipe else "model.layers=te" if layers == "te" else None):
        if not on_gpu or not machine.has_te:
            raise UserError(f"{needs_te} needs {_NO_TE if on_gpu else 'a GPU, and this run has none'}.")
        if layers == "local":
            raise UserError(f"{needs_te} needs Transformer Engine's layers. Set model.layers=auto.")
    if fp8.recipe:
        _check_fp8_training(config, machine, model, is_bf16)
    heads_suit_flash = all(core.head_dim in range(8, 257, 8) for core in model.softmax_cores)
    has_varlen = on_gpu and is_bf16 and machine.capability >= (8, 0) and heads_suit_flash
    attention, has_hopper = config.model.attention, machine.capability >= (9, 0)
    if attention not in ("auto", "sdpa") and not (has_varlen and (has_hopper or attention != "fa4")):
        least = "9.0" if attention == "fa4" else "8.0"
        raise UserError(
            f"model.attention={attention} needs bfloat16 on a GPU of compute capability {least} or more. Use auto."
        )
    uses_te, uses_varlen = on_gpu and machine.has_te and layers != "local", has_varlen and attention != "sdpa"
    return Kernels(
        te=uses_te,
        varlen_attention=uses_varlen,
        flash_attention_4=uses_varlen and has_hopper and attention != "fa2",
        fla=bool(model.linear_attention) and _uses_fla(config, machine, is_bf16),
        gpu_fusions=on_gpu,
        fused_accumulation=not config.lora.rank,
        compiled_head=on_gpu and config.model.head == "auto",
        fp8_recipe=fp8.recipe,
        # Delayed scales come from earlier micro-batches, and RL's gradients vary too widely for E4M3's range.
        fp8_format=("hybrid" if fp8.recipe == "delayed" else "e4m3") if fp8.format == "auto" else fp8.format,
        bf16_layers=(fp8.first_layers_bf16, fp8.last_layers_bf16),
    )


def _uses_fla(config: Config, machine: Machine, is_bf16: bool) -> bool:
    """Return whether linear attention runs on fla's kernel. A GPU never takes the far slower torch form unasked."""
    choice = config.model.linear_attention
    if choice == "torch" or (choice == "auto" and not machine.gpus):
        return False
    if not machine.gpus or not is_bf16 or machine.capability < (8, 0):
        raise UserError(
            "fla's kernel needs bfloat16 on a GPU of compute capability 8.0 or more. Set model.linear_attention=torch."
        )
    if not machine.has_fla:
        raise UserError(
            "This model's linear attention needs flash-linear-attention, which is not installed. Use the Docker image "
            "or `make install-fla`, or set model.linear_attention=torch, which takes far more time and memory."
        )
    return True


def _check_fp8_training(config: Config, machine: Machine, model: Architecture, is_bf16: bool) -> None:
    fp8, tp, available = config.fp8, config.parallel.tp, fp8_recipes(machine.capability)
    if fp8.recipe not in available:
        hint = f"It has {', '.join(available)}." if available else "It has no FP8. Set fp8.recipe=null."
        raise UserError(f"fp8.recipe={fp8.recipe} does not run on the {machine.gpu_name}. {hint}")
    if not is_bf16:
        raise UserError("fp8.recipe needs model.dtype=bfloat16.")
    if fp8.first_layers_bf16 + fp8.last_layers_bf16 >= (layers := len(model.layers)):
        raise UserError(
            f"fp8.first_layers_bf16 and fp8.last_layers_bf16 leave none of {layers} layers in FP8. Lower them."
        )
    multiple = 32 if fp8.recipe == "mxfp8" else 16
    for size in (model.hidden, *(width for block in model.distinct_blocks for width in block.shard_widths(tp))):
        if size % multiple:
            raise UserError(
                f"fp8.recipe={fp8.recipe} needs weights whose dimensions are multiples of {multiple}, and at "
                f"parallel.tp={tp} one is {size}. Lower parallel.tp, or set fp8.recipe=null."
            )
