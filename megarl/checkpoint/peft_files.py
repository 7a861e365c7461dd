"""Reading and writing the tensors of a PEFT folder, and the form of it that SGLang loads."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from megarl.checkpoint.adapter_folder import ADAPTER_FILE, PEFT_PREFIX, peft_module, plain_name, write_adapter_config
from megarl.checkpoint.hf_files import write_shards
from megarl.models.architecture import Architecture
from megarl.models.lora import Adapter, Lora, adapter_table, sglang_modules
from megarl.models.weight_map import Weight


class PeftReader:
    """Reads the entries of the adapter table from a PEFT folder. See `weights.Reader`."""

    def __init__(self, folder: Path, model: Architecture, lora: Lora) -> None:
        self._file, self._rank = safe_open(folder / ADAPTER_FILE, "pt"), lora.rank
        stored = {plain_name(name): name for name in self._file.keys()}  # noqa: SIM118
        self._names = {
            weight: stored[f"{peft_module(adapter, lora)}.{kind}.weight"]
            for adapters in adapter_table(model, lora).values()
            for adapter in adapters
            for weight, kind in ((adapter.a, "lora_A"), (adapter.b, "lora_B"))
        }

    def dtype(self, weight: Weight) -> torch.dtype:
        return self.read(weight, range(1)).dtype

    def read(self, weight: Weight, part: range) -> Tensor:
        tensor: Tensor = self._file.get_tensor(self._names[weight])
        if weight.expert is not None:
            is_a = weight.name.endswith("lora_A")
            stacked = tensor.unflatten(0, (-1, self._rank)) if is_a else tensor.unflatten(1, (self._rank, -1))
            tensor = stacked.select(0 if is_a else 2, weight.expert)
        return tensor[part.start : part.stop]


def write_peft(folder: Path, model: Architecture, lora: Lora, base: str, read: Callable[[Weight], Tensor]) -> None:
    """Write the adapters as PEFT does, getting each factor from `read`. `base` names the model that they belong to."""
    by_module: dict[str, list[Adapter]] = {}
    for adapter in (adapter for adapters in adapter_table(model, lora).values() for adapter in adapters):
        by_module.setdefault(peft_module(adapter, lora), []).append(adapter)
    factors = {
        module: (torch.cat([read(e.a) for e in experts]), torch.stack([read(e.b) for e in experts], 2).flatten(1))
        for module, experts in by_module.items()
    }
    _write(folder, factors, lora, base)


def write_for_engine(
    folder: Path, model: Architecture, lora: Lora, read: Callable[[Weight], Tensor], engine: str
) -> None:
    """Write the adapters for an engine to load. SGLang fuses projections, and needs an adapter for each part."""
    if engine != "sglang":
        return write_peft(folder, model, lora, "", read)
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    for base, adapters in adapter_table(model, lora).items():
        own = {adapter.hf_rows[0][0]: (read(adapter.a), read(adapter.b)) for adapter in adapters}
        like = next(iter(own.values()))[0]
        for name, (rows, *_) in base.hf_shapes.items():
            a, b = own.get(name) or (torch.zeros_like(like), like.new_zeros(rows, lora.rank))
            module = name.removesuffix(".weight")
            if module.endswith("_qkv"):  # Linear attention's queries, keys and values.
                parts = b.split([source.rows for source in base.sources if source.hf_name == name])
                factors |= {module[:-3] + letter: (a, part) for letter, part in zip("qkv", parts, strict=True)}
            else:
                factors[module] = a, b
    _write(folder, factors, Lora(lora.rank, lora.alpha, sglang_modules(lora)), base="")


def _write(folder: Path, factors: dict[str, tuple[Tensor, Tensor]], lora: Lora, base: str) -> None:
    tensors = (
        (f"{PEFT_PREFIX}{module}.lora_{kind}.weight", factor.clone())  # safetensors refuses a tensor given twice.
        for module, pair in factors.items()
        for kind, factor in zip("AB", pair, strict=True)
    )
    ((name, _),) = write_shards(folder, tensors, writer=0, shard_bytes=torch.inf)
    (folder / name).rename(folder / ADAPTER_FILE).chmod(folder.stat().st_mode & 0o666)
    write_adapter_config(folder, lora, base)
