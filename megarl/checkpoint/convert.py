"""Converting between Hugging Face and Megatron format, in one process with no GPU, one tensor at a time."""

import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from megarl.checkpoint.carried import carried_tensors, store_carried
from megarl.checkpoint.hf_files import finish_shards, write_shards
from megarl.checkpoint.manifest import write_manifest
from megarl.checkpoint.megatron_writer import write_megatron
from megarl.checkpoint.model_folder import ModelFolder
from megarl.checkpoint.peft_files import write_peft
from megarl.checkpoint.released_form import in_released_form
from megarl.checkpoint.weights import open_adapter_reader, open_reader, read_whole, to_hf
from megarl.core.errors import RunError, UserError
from megarl.core.files import explain_write_error, publish
from megarl.models.lora import saved_table
from megarl.models.weight_map import Weight
from megarl.models.weight_table import count_parameters, weight_table


@dataclass(frozen=True)
class Conversion:
    """What to convert, and into which format."""

    source: ModelFolder
    to: Literal["hf", "megatron", "peft"]  # The first two merge any adapters.
    dtype: str | None  # None keeps each tensor's dtype.
    shard_bytes: float  # The largest size of one output file, unless a single tensor is larger.

    @property
    def parameters(self) -> int:
        model, adapter = self.source.architecture, self.source.adapter
        if self.to == "peft" and adapter:
            return sum(math.prod(weight.shape) for weight in saved_table(model, adapter.lora))
        return count_parameters(model)


def convert_folder(
    conversion: Conversion, destination: Path, advance: Callable[[int], None], check: Callable[[Path], None]
) -> None:
    """Write the converted model to `destination`, which appears only once it is complete.

    `advance` is called with each weight's number of parameters. `check` is called on the finished temporary folder,
    and can reject it by raising.
    """
    destination = destination.resolve()
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        partial = destination.with_name(f".{destination.name}.{os.getpid()}.partial")
        partial.mkdir()
    except OSError as error:
        raise UserError(explain_write_error(destination, error)) from error
    try:
        (_write_adapters if conversion.to == "peft" else _write_converted)(conversion, partial, advance)
        check(partial)
        publish(partial, destination)  # Renaming fails if the destination is no longer empty.
    except (OSError, RuntimeError) as error:
        raise RunError(explain_write_error(destination, error)) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def as_hf(model: ModelFolder, scratch: Path) -> ModelFolder:
    """Return the model in Hugging Face format, converting it into `scratch` unless an engine can load it."""
    if model.is_servable:
        return model
    convert_folder(Conversion(model, "hf", None, 1e9), scratch, advance=lambda _: None, check=lambda _: None)
    return ModelFolder(scratch.resolve(), model.architecture, is_megatron=False)


def _write_adapters(conversion: Conversion, folder: Path, advance: Callable[[int], None]) -> None:
    source = conversion.source
    assert source.adapter
    reader = open_adapter_reader(source.adapter, source.architecture)

    def read(weight: Weight) -> Tensor:
        advance(math.prod(weight.shape))
        factor = read_whole(reader, weight)
        return factor.to(getattr(torch, conversion.dtype)) if conversion.dtype else factor

    write_peft(folder, source.architecture, source.adapter.lora, source.name, read)
    source.copy_tokenizer(folder)


def _write_converted(conversion: Conversion, folder: Path, advance: Callable[[int], None]) -> None:
    model, reader = conversion.source.architecture, open_reader(conversion.source)
    table = weight_table(model)

    def dtype(weight: Weight) -> torch.dtype:
        return getattr(torch, conversion.dtype) if conversion.dtype and not weight.is_frozen else reader.dtype(weight)

    def read(weight: Weight) -> Tensor:
        advance(0 if weight.is_frozen else math.prod(weight.shape))
        return read_whole(reader, weight).to(dtype(weight))

    conversion.source.copy_config_and_tokenizer(folder, conversion.dtype)
    if conversion.to == "hf":
        trained = in_released_form((named for weight in table for named in to_hf(weight, read(weight))), model)
        tensors = chain(trained, carried_tensors(conversion.source))
        finish_shards(folder, write_shards(folder, tensors, 0, conversion.shard_bytes))
        return
    stacked = {weight.key: dtype(weight) for weight in table}
    if mixed := next((weight for weight in table if dtype(weight) != stacked[weight.key]), None):
        raise UserError(f"Layers store {mixed.name} in different dtypes, and Megatron stacks them. Pass --dtype.")
    write_megatron(folder, model, read, dtype, conversion.shard_bytes)
    store_carried(conversion.source, folder)
    write_manifest(folder, run=None)
