"""Runtime patches to torch, each with its reason. Each applies to the whole process."""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

MIN_ONEDNN_ELEMENTS = 2**16  # For a smaller matrix, oneDNN's setup takes longer than it saves.


def treat_cpu_tensors_as_cuda() -> None:
    """Patch the two tensor methods through which Megatron would reject CPU tensors."""
    # Megatron calls .cuda() on tied embeddings before pipeline stages exchange them.
    torch.Tensor.cuda = lambda self, *_, **__: self  # type: ignore[method-assign]
    # Its distributed optimizer compares Parameter.type() with "torch.cuda.FloatTensor".
    torch.nn.Parameter.type = _cuda_type_name  # type: ignore[method-assign, assignment]


def identify_ipc_gpus_by_uuid() -> None:
    """Apply SGLang's patch to torch, with which a CUDA IPC handle names its GPU by UUID.

    The trainer and a server see different sets of GPUs, so a device index means different things to each.
    """
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

    monkey_patch_torch_reductions()


def suits_onednn(dtype: torch.dtype) -> bool:
    """Return whether `use_onednn_matmul` speeds up matmuls of this dtype on this CPU."""
    has_onednn_and_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(has_onednn_and_avx512 and dtype == torch.float32)


@cache
def use_onednn_matmul() -> torch.library.Library:
    """Run float32 matmuls on oneDNN. torch's default library keeps to AVX2 on AMD CPUs, and is a fifth slower there.

    The patch lasts as long as the returned object, which the cache keeps alive.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is overridden.
        library.impl("mm", onednn_matmul, "CPU")
    return library


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply [m, k] by [k, n], on oneDNN if the operands are large and float32, and otherwise on torch's kernel."""
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    if left.dtype == right.dtype == torch.float32 and len(left) and right.numel() >= MIN_ONEDNN_ELEMENTS and is_dense:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return result
    return torch.mm(left, right, out=left.new_empty(0))  # `mm.out` is a separate operator, which is not overridden.


def _cuda_type_name(parameter: Tensor, *args: Any, **kwargs: Any) -> Any:
    result: Any = torch.Tensor.type(parameter, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result
