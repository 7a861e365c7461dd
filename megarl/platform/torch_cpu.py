"""The one runtime patch to torch: float32 matrix products on oneDNN, where the CPU has AVX-512.

torch's default library keeps to AVX2 on AMD's processors, and is a fifth slower there.
"""

import warnings
from functools import cache

import torch
from torch import Tensor

_LEAST_WEIGHTS = 2**16  # Below this, setting a product up takes longer than it saves.


def suits_onednn(dtype: torch.dtype) -> bool:
    has_both = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(has_both and dtype == torch.float32)


@cache
def multiply_on_onednn() -> torch.library.Library:
    """For the whole process. The patch lasts as long as the result, which the cache keeps."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That a kernel is overridden.
        library.impl("mm", product, "CPU")
    return library


def product(left: Tensor, right: Tensor) -> Tensor:
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    if left.dtype == right.dtype == torch.float32 and len(left) and right.numel() >= _LEAST_WEIGHTS and is_dense:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
        return result
    return torch.mm(left, right, out=left.new_empty(0))  # Another operator, and so torch's own.
