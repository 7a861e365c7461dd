"""Loading a model folder, in either format, into this rank's part of a Megatron model."""

from collections.abc import Iterable

import torch
from megatron.core import parallel_state

from megarl.checkpoint.model_folder import ModelFolder
from megarl.checkpoint.weights import Reader, load_shard, new_value_head, open_adapter_reader, open_reader
from megarl.models.kernels import Kernels
from megarl.models.layout import Layout
from megarl.models.lora import Lora
from megarl.models.low_rank import initial_a
from megarl.models.megatron_model import Model, build_model, with_adapters
from megarl.models.weight_map import Weight
from megarl.models.weight_table import HEAD

_CPU_KERNELS = Kernels()


def load_model(
    folder: ModelFolder,
    layout: Layout,
    dtype: torch.dtype,
    device: torch.device,
    recompute: bool = False,
    value_head_seed: int | None = None,
    kernels: Kernels = _CPU_KERNELS,
) -> Model:
    """Build this rank's part of the model and load its weights, reading only that part of the files.

    With `value_head_seed` the result is a new critic: the folder's model with a random value head.
    """
    architecture = folder.architecture if value_head_seed is None else folder.architecture.as_critic()
    reader = open_reader(folder)
    model = build_model(architecture, layout, dtype, device, recompute, kernels)
    for weight, parameter in model.weights():
        if weight.name == HEAD and value_head_seed is not None:
            parameter.data.copy_(new_value_head(architecture.hidden, value_head_seed))
        else:
            load_shard(reader, weight, parameter, parallel_state.get_tensor_model_parallel_rank(), layout.tp)
    return model


def add_adapters(model: Model, lora: Lora, start: ModelFolder, seed: int) -> Model:
    """Return the model with adapters: those of `start` if it has any, and otherwise new ones that change nothing."""
    model = with_adapters(model, lora)
    factors = [pair for adapters in model.adapters.values() for pair in adapters.weights()]
    if start.adapter:
        load_whole(open_adapter_reader(start.adapter, start.architecture), factors)
    else:
        for weight, parameter in factors:
            if weight.name.endswith("lora_A"):
                parameter.data.copy_(initial_a(weight, seed))
    return model


def load_whole(reader: Reader, parameters: Iterable[tuple[Weight, torch.Tensor]]) -> None:
    """Fill parameters that tensor parallelism does not split."""
    for weight, parameter in parameters:
        load_shard(reader, weight, parameter, rank=0, size=1)
