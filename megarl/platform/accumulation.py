"""Adding a weight's gradient to its float32 buffer as it is computed, with no temporary of the weight's size."""

from functools import cache

import torch
from torch import Tensor


def can_output_float32(operand: Tensor) -> bool:
    """Return whether a matmul of `operand` can output float32 directly.

    cuBLAS accumulates in float32 anyway, and can skip the rounding. torch has no such kernel for a CPU.
    """
    return operand.is_cuda and operand.dtype == torch.bfloat16 and _is_ampere_or_newer()


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total` in place.

    `left` is [m, k] and `right` is [k, n]. `total` is [m, n], and may have a wider dtype.
    """
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif can_output_float32(left):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def add_embedding_gradient(ids: Tensor, grad: Tensor, total: Tensor) -> None:
    """Add the rows of `grad`, [*ids.shape, hidden], to the rows `ids` of `total`.

    A GPU adds in any order, so each id's rows are first summed into one, by torch's deterministic kernel.
    """
    ids, grad = ids.flatten(), grad.flatten(0, -2)
    ordered = ids.sort().values
    sums = torch.ops.aten.embedding_dense_backward(grad, torch.searchsorted(ordered, ids), len(ids), -1, False)
    total.index_add_(0, ordered, sums.to(total.dtype))


@cache
def _is_ampere_or_newer() -> bool:
    return torch.cuda.get_device_capability() >= (8, 0)
