"""Everything that the rehearsal patches, each with its reason. The patches cannot be undone."""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers the backend.
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from megarl.core.errors import UserError
from megarl.platform.device import activate
from megarl.trainer.logit_kernels import LogitKernels

from .fake_delta_rule import FakeDeltaRule
from .fake_gpu import DEVICE, FakeGpu
from .rows import SyntheticRollouts

# Each stage's process would otherwise spend seconds on these.
_IMPORTED_ON_FIRST_USE = (
    "torch._dynamo",
    "megatron.core.models.mimo",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
)


def _replace(owner: Any, **names: Any) -> None:
    for name, value in names.items():
        getattr(owner, name)  # Fail if it is gone, since the patch would then do nothing.
        setattr(owner, name, value)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _megatron(name: str) -> Any:
    return importlib.import_module(f"megatron.core.{name}")


@functools.cache
def import_trainer() -> None:
    """Import the trainer and Megatron as on a GPU, without the libraries that need a CUDA driver."""
    # These need a driver. Without the first two, Megatron takes its local layers and torch's AdamW.
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(["transformer_engine", "apex", "flash_attn", "cutlass", "fla"]))
    activate(on_gpu=True)
    # A compiled function would launch a kernel. Uncompiled, it allocates at least as much.
    _replace(torch, compile=lambda function=None, **_: function or (lambda function: function))
    for name in ("megarl.trainer.trainer", *_IMPORTED_ON_FIRST_USE):
        importlib.import_module(name)
    ctypes.CDLL(str(_compiled_hooks())).install()


def _compiled_hooks() -> Path:
    """Compile cuda_hooks.cpp unless it is cached, and return the library's path."""
    source, torch_folder = Path(__file__).with_name("cuda_hooks.cpp"), Path(torch.__file__).parent
    version = hashlib.sha256(source.read_bytes() + f"{torch.__version__} {torch_folder}".encode()).hexdigest()
    library = Path(torch.hub.get_dir()).with_name("megarl") / f"cuda_hooks-{version[:16]}.so"
    if library.exists():
        return library
    if not shutil.which("c++"):
        raise UserError("The rehearsal compiles a few lines of C++, and there is no c++ on the path. Install g++.")
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:  # Another rehearsal may be doing the same.
        built = Path(scratch, library.name)
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include", f"-L{torch_folder}/lib"]
        subprocess.run(["c++", *flags, source, "-ltorch_cpu", "-lc10", "-o", built], check=True)
        built.replace(library)
    return library


def install(gpu: FakeGpu, rollouts: SyntheticRollouts, rank: int, ranks: int) -> None:
    """Patch this process to be rank `rank` of `ranks`, on the fake GPU."""
    _patch_driver(gpu)
    _patch_tensor_methods(gpu)
    _patch_process_groups(gpu, rank, ranks)
    _patch_kernels(gpu)
    _patch_routing(gpu)
    _patch_pipeline_shapes(rollouts)
    # There are no weights to read.
    _replace(sys.modules["megarl.checkpoint.loading"], open_reader=_nothing, load_shard=_nothing)
    # The packer would spread so few rows over all replicas, in micro-batches that are not full.
    _replace(sys.modules["megarl.trainer.step_data"], plan_microbatches=rollouts.plan)
    # A row without an advantage would not be computed, and an estimator may give any row none.
    _replace(sys.modules["megarl.trainer.trainer"], row_advantages=lambda index, *_: (np.ones(len(index)), {}))


class _Stream:
    """A CUDA stream or event that does nothing."""

    def record_event(self, *_: Any) -> "_Stream":
        return self

    wait_stream = wait_event = record_event


def _patch_driver(gpu: FakeGpu) -> None:
    torch.autograd.set_multithreading_enabled(False)  # Autograd's threads would each ask for a device.
    _replace(
        torch.cuda,
        _lazy_init=_nothing,
        set_device=_nothing,
        current_device=lambda: DEVICE,
        get_device_capability=lambda *_: (9, 0),  # A broadcast asks whether NCCL has FP8.
        is_current_stream_capturing=lambda: False,
        synchronize=lambda *_: gpu.recorder.record_sync(),
        Stream=_Stream,
        current_stream=_Stream,
        stream=contextlib.nullcontext,
        manual_seed=_nothing,
        get_rng_state=_nothing,
    )
    # No random number is drawn, but recomputation saves and restores the random state.
    random = _megatron("tensor_parallel.random")
    _replace(random, _get_cuda_rng_state=_nothing, _set_cuda_rng_state=_nothing)
    _replace(random.CudaRNGStatesTracker, fork=lambda *_: contextlib.nullcontext())


def _patch_tensor_methods(gpu: FakeGpu) -> None:
    def move_parameters(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
        for part in module.modules():
            for name, parameter in list(part.named_parameters(recurse=False)):
                if not parameter.is_cuda:
                    setattr(part, name, moved := torch.nn.Parameter(parameter.data.to(device)))
                    vars(moved).update(vars(parameter))
            for name, buffer in list(part.named_buffers(recurse=False)):
                setattr(part, name, buffer.to(device))
        return module

    def resize(storage: torch.UntypedStorage, size: int, real: Any = torch.UntypedStorage.resize_) -> None:
        real(storage, size)
        gpu.recorder.record_resize(storage)

    def type_name(tensor: Tensor, dtype: torch.dtype | None = None) -> Any:
        if dtype:
            return tensor.to(dtype)
        return torch.empty(0, dtype=tensor.dtype).type().replace("torch.", "torch.cuda.")

    _replace(torch.nn.Module, to=move_parameters)  # A real tensor cannot become a fake one in place.
    _replace(Tensor, pin_memory=lambda tensor: tensor)  # Pinning needs a driver.
    _replace(torch.UntypedStorage, resize_=resize)  # Offloading does this, and it bypasses the dispatcher.
    _replace(FakeTensor, type=type_name)  # The distributed optimizer reads it, and a fake tensor says "meta".
    _replace(FakeTensor, tolist=lambda tensor: tensor.cpu().tolist())  # One copy, as on a GPU.


def _patch_process_groups(gpu: FakeGpu, rank: int, ranks: int) -> None:
    """Make every process group a fake one, and remember which backend was asked for."""

    def world() -> Any:
        return dist.group.WORLD

    def init_process_group(backend: str, real: Any = dist.init_process_group, **_: Any) -> None:
        real("fake", store=dist.HashStore(), rank=rank, world_size=ranks)
        gpu.backends[world().group_name] = backend

    def new_group(ranks: Any = None, backend: str | None = None, real: Any = dist.new_group, **_: Any) -> Any:
        group = real(ranks, backend="fake")
        if isinstance(group, dist.ProcessGroup):
            gpu.backends[group.group_name] = backend or gpu.backends[world().group_name]
        return group

    def all_gather_object(values: list[Any], value: Any, group: Any = None) -> None:
        gpu.record_object_collective("all_gather_object", group or world())
        values[:] = [value] * len(values)

    def broadcast_object_list(values: list[Any], src: int = 0, group: Any = None) -> None:
        gpu.record_object_collective("broadcast_object_list", group or world())

    _replace(dist, init_process_group=init_process_group, new_group=new_group)
    # torch would unpickle what no rank has sent. Every rank is taken to say the same as this one.
    _replace(dist, all_gather_object=all_gather_object, broadcast_object_list=broadcast_object_list)


def _patch_kernels(gpu: FakeGpu) -> None:
    def one_kernel(allocate: Callable[..., Any]) -> Callable[..., Any]:
        def launch(*inputs: Any) -> Any:
            results = allocate(*inputs)
            gpu.recorder.record_launch(sum(x.nbytes for x in tree_leaves([inputs, results]) if isinstance(x, Tensor)))
            return results

        return launch

    def halved(gate_and_up: Tensor, *_: Tensor) -> Tensor:
        return gate_and_up.new_empty(*gate_and_up.shape[:-1], gate_and_up.shape[-1] // 2)

    # SwiGLU is one Triton kernel, which allocates only its results.
    _replace(
        _megatron("fusions.fused_bias_swiglu"),
        HAVE_TRITON=False,
        swiglu=one_kernel(halved),
        weighted_swiglu=one_kernel(halved),
        swiglu_back=one_kernel(lambda _, inputs: torch.empty_like(inputs)),
        weighted_swiglu_back=one_kernel(lambda _, *inputs: tuple(map(torch.empty_like, inputs))),
    )

    # Compiled, each of the output layer's two formulas allocates only its result. The first reads the logits twice.
    def sums(logits: Tensor, *_: Any) -> Tensor:
        gpu.recorder.record_launch(logits.nbytes)
        return logits.new_empty(len(logits), 4)

    gradient = one_kernel(lambda logits, *others: torch.empty_like(logits, dtype=others[-1]))
    _replace(sys.modules["megarl.trainer.loading"], compiled_kernels=lambda: LogitKernels(one_kernel(sums), gradient))

    attention: Any = sys.modules["megarl.models.attention.varlen"]

    def flash_backward(
        grad: Tensor, inputs: Any, results: Any, runs: Any, real: Any = attention.kernel_backward
    ) -> Any:
        grads, (query, key, _) = real(grad, inputs, results, runs), inputs
        tokens, heads, head_dim = query.shape
        workspace = 4 * (tokens + 128 * (len(runs.query_bounds) - 1)) * heads * (head_dim + 1)
        if key.shape[1] != heads:
            workspace += 2 * len(key) * heads * head_dim * key.itemsize
        gpu.recorder.record_workspace("FlashAttention-2's workspace", workspace)
        return grads

    # A fake operator allocates only its results. The real one also sums the queries' gradient in float32, padded by
    # 128 for each run, and holds the keys' and values' gradients once for each query head.
    _replace(attention, kernel_backward=flash_backward)

    delta_rule: Any = sys.modules["megarl.models.layers"]
    _replace(delta_rule, fla_delta_rule=lambda inputs, states, level: FakeDeltaRule.apply(level, states, *inputs))

    def efficient_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Any:
        bias = query.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf).expand(*query.shape[:3], -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]

    # SDPA asks the device which kernels it has. With a mask, every GPU has this one.
    _replace(torch.nn.functional, scaled_dot_product_attention=efficient_attention)


def _patch_routing(gpu: FakeGpu) -> None:
    """Route the same number of tokens to every expert, since the real counts would depend on tensors' values."""

    def read_counts(dispatcher: Any, point: str, tokens_per_expert: Tensor) -> Tensor:
        if point != dispatcher.cuda_sync_point:
            return tokens_per_expert
        gpu.recorder.record_sync()
        bounds = np.arange(dispatcher.num_experts + 1) * dispatcher.num_out_tokens // dispatcher.num_experts
        sent = np.diff(bounds).reshape(dispatcher.ep_size, -1)  # [rank, its expert]
        received = np.tile(sent[dispatcher.ep_group.rank()], (dispatcher.ep_size, 1))
        if dispatcher.ep_size > 1:
            dispatcher.input_splits, dispatcher.output_splits = sent.sum(1), received.sum(1)
        dispatcher.num_global_tokens_per_local_expert = torch.from_numpy(received)
        return torch.from_numpy(received.sum(0))

    _replace(
        _megatron("transformer.moe.token_dispatcher").MoEAlltoAllTokenDispatcher,
        _maybe_dtoh_and_synchronize=read_counts,
    )


def _patch_pipeline_shapes(rollouts: SyntheticRollouts) -> None:
    """Supply the shapes that a pipeline stage would receive from its neighbours as tensors' values."""
    communicator = _megatron("pipeline_parallel.p2p_communication").P2PCommunicator
    real: Callable[..., Any] = communicator._communicate_shapes

    def communicate_shapes(self: Any, *arguments: Any) -> tuple[list[int], list[int]]:
        real(self, *arguments)
        return rollouts.hidden_shape, rollouts.hidden_shape

    _replace(communicator, _communicate_shapes=communicate_shapes)
