"""A cache of operators' results on fake tensors, which is several times faster than torch's own dispatch."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager


class OpCache:
    """Remembers the shape of each call's result, since every layer repeats the same calls.

    The first call with a given signature goes through torch, with all of its checks.
    """

    def __init__(self, mode: FakeTensorMode, device: torch.device) -> None:
        self._mode, self._device = mode, device
        self._results: dict[Any, tuple[Any, ...] | None] = {}  # Shape, strides and dtype; None for a call in place.

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        """Return the operator's result. `tensors` lists the tensors among its arguments."""
        if not tensors or not all(isinstance(t, FakeTensor) and not t._is_zerotensor() for t in tensors):
            return operator(*args, **kwargs)
        if operator.is_view:
            with in_kernel_invocation_manager(self._mode):
                views = operator(*args, **kwargs)
            if isinstance(views, Tensor):
                return FakeTensor(self._mode, views, self._device)
            return [FakeTensor(self._mode, view, self._device) for view in views]
        key = operator, _signature(args), _signature(list(kwargs.items()))
        if key not in self._results:
            result = operator(*args, **kwargs)
            if result is args[0] and torch.Tag.inplace_view not in operator.tags:
                self._results[key] = None
            elif isinstance(result, FakeTensor) and result.is_cuda and _is_new(result, tensors):
                self._results[key] = result.shape, result.stride(), result.dtype
            return result
        if (known := self._results[key]) is None:
            return args[0]
        with in_kernel_invocation_manager(self._mode):
            result = torch.empty_strided(known[0], known[1], dtype=known[2], device="meta")
        return FakeTensor(self._mode, result, self._device)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _is_new(result: Tensor, inputs: list[Tensor]) -> bool:
    """Return whether the result fills a storage of its own, which no input shares."""
    storage = result.untyped_storage()
    return storage.nbytes() == result.nbytes and all(storage is not tensor.untyped_storage() for tensor in inputs)
