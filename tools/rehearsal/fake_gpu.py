"""A fake GPU, whose tensors have shapes but no values. Tensors on the host stay real."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorDeviceMismatchError,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import arg_tree_leaves, tree_leaves

from megarl.core.errors import RunError

from .op_cache import OpCache
from .recorder import Recorder, calling_line

DEVICE = torch.device("cuda", 0)
aten, _DEVICE_OF = torch.ops.aten, torch.ops.prim.device.default
_WITHOUT_KERNEL = {
    aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view,
    aten._efficientzerotensor, aten.squeeze_, aten.unsqueeze_, aten.set_,
}  # fmt: skip
_READS_PART = {aten.embedding, aten.index_select, aten.index, aten.gather}  # Of its first argument.
_WRITES_PART = {aten.index_add_, aten.index_copy_, aten.index_put_, aten.scatter_add_, aten.scatter_reduce_}
_ONLY_WRITES = {aten.copy_, aten.fill_, aten.zero_, aten.zeros_like, aten.ones_like, aten.new_zeros}


class GpuMisuse(RunError):
    """The trainer did something that would fail on a real GPU."""

    @classmethod
    def here(cls, what: str) -> "GpuMisuse":
        """Return the error, with the line of megarl or Megatron that is running."""
        return cls(f"{what}, at {calling_line()}.")


class FakeGpu(TorchDispatchMode):
    """Intercepts every torch operator, checks it and records it. Any value that is read from the GPU is 1."""

    def __init__(self) -> None:
        super().__init__()
        self.recorder, self._fakes = Recorder(), FakeTensorMode(allow_non_fake_inputs=True)
        self._op_cache = OpCache(self._fakes, DEVICE)
        self.backends: dict[str, str] = {}  # The backend that the trainer asked for, by process group name.

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make the CUDA tensors of the block fake."""
        with self._fakes, self:
            yield

    def record_object_collective(self, name: str, group: dist.ProcessGroup) -> None:
        """Record a collective on Python objects, which must use gloo."""
        if "gloo" not in self.backends[group.group_name]:
            raise GpuMisuse.here(f"{name} sent an object over NCCL")
        self.recorder.record_collective("gloo", name)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is _DEVICE_OF:  # It is by far the most frequent operator, so it is answered first.
            return args[0].fake_device
        kwargs = kwargs or {}
        tensors = [leaf for leaf in arg_tree_leaves(*args, **kwargs) if isinstance(leaf, Tensor)]
        on_gpu = [tensor for tensor in tensors if isinstance(tensor, FakeTensor)]
        if any(tensor.numel() and not tensor.untyped_storage().nbytes() for tensor in on_gpu):
            raise GpuMisuse.here(f"{operator} was given a tensor that is offloaded")
        if operator.namespace == "c10d":
            return self._collective(operator, args, tensors)
        target = kwargs.get("device")
        if not on_gpu and (target is None or target.type != "cuda"):
            return self._on_host(operator, args, kwargs)
        result = self._transfer(operator, args, kwargs)
        if result is None:
            result = self._on_gpu(operator, args, kwargs, tensors)
            if not operator.is_view and operator.overloadpacket not in _WITHOUT_KERNEL:
                self.recorder.record_launch(_moved_bytes(operator, on_gpu, result))
        for leaf in [] if operator.is_view else tree_leaves(result):
            if isinstance(leaf, FakeTensor) and leaf.fake_device.type == "cuda" and not leaf._is_zerotensor():
                self.recorder.record_allocation(leaf.untyped_storage())
        return result

    def _on_host(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with unset_fake_temporarily():
            if operator is aten.empty.memory_format and kwargs.get("pin_memory"):  # Counted but not allocated.
                result = torch.empty((), dtype=kwargs.get("dtype")).expand(args[0])
                self.recorder.record_pinned(result.nbytes)
                return result
            return operator(*args, **kwargs)

    def _on_gpu(self, operator: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        if _indexing_waits(operator, args):
            self.recorder.record_sync()
        try:
            return self._op_cache.call(operator, args, kwargs, tensors)
        except FakeTensorDeviceMismatchError as error:
            raise GpuMisuse.here(f"{operator} was given tensors on both the CPU and the GPU") from error
        except DynamicOutputShapeException as error:
            raise GpuMisuse.here(f"{operator} cannot be rehearsed: the size of its result depends on values") from error
        except DataDependentOutputException as error:
            raise GpuMisuse.here(f"{operator} cannot be rehearsed: it waits for the GPU's values") from error

    def _transfer(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the result of an operator that copies between the host and the GPU, or None for any other."""
        result: Any
        if operator is aten._local_scalar_dense.default:
            result, is_blocking = 1.0 if args[0].is_floating_point() else 1, True
        elif operator is aten.copy_.default and args[0].is_cuda != args[1].is_cuda:
            result, is_blocking = args[0], not any(args[2:])
        elif operator is aten._to_copy.default and (to := kwargs.get("device", args[0].device)) != args[0].device:
            shape, dtype = args[0].shape, kwargs.get("dtype", args[0].dtype)
            if to.type == "cuda" and args[0].is_cuda:
                return None
            if to.type == "cuda":
                result = torch.empty(shape, dtype=dtype, device=DEVICE)
            else:
                result = self._on_host(torch.ones, [shape], {"dtype": dtype, "device": to})
            is_blocking = not kwargs.get("non_blocking")
        else:
            return None
        if is_blocking:
            self.recorder.record_sync()
        return result

    def _collective(self, operator: Any, args: Any, tensors: list[Tensor]) -> Any:
        """Check and record a collective. No other rank exists, so its tensors stay as they are."""
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        name = operator.__name__.removesuffix(".default").strip("_")
        # A group with both backends would take a CPU tensor, and silently send it the slow way. Only one module may.
        backends, wants_gloo = self.backends[group.group_name], calling_line().startswith("megarl.trainer.collectives:")
        backend = "gloo" if backends == "gloo" or (wants_gloo and "gloo" in backends) else "nccl"
        if name != "barrier" and any(tensor.is_cuda != (backend == "nccl") for tensor in tensors):
            raise GpuMisuse.here(f"{name} over {backend} was given a {'CPU' if backend == 'nccl' else 'GPU'} tensor")
        self.recorder.record_collective(backend, name, sum(tensor.nbytes for tensor in tensors))
        work = FakeWork().boxed()
        return (args[0], work) if len(operator._schema.returns) == 2 else work


def _moved_bytes(operator: Any, inputs: list[FakeTensor], result: Any) -> int:
    read = [min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in inputs]  # It may be expanded.
    written = sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
    if operator.overloadpacket in _READS_PART:
        return sum(read[1:]) + 2 * written
    if operator.overloadpacket in _WRITES_PART:
        return 3 * sum(read[1:])
    return sum(read[operator.overloadpacket in _ONLY_WRITES :]) + written


def _indexing_waits(operator: Any, args: Any) -> bool:
    """Return whether an indexing operator makes the host wait for the GPU.

    An index on the CPU takes a blocking copy. A boolean mask is turned into positions, unless a scalar is assigned.
    """
    if operator not in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return False
    indices = [index for index in args[1] if index is not None]
    fills = operator is not aten.index.Tensor and len(indices) == 1 and not args[2].is_cuda and args[2].numel() == 1
    return any(not index.is_cuda or (index.dtype == torch.bool and not fills) for index in indices)
