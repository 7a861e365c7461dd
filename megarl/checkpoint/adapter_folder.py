"""Adapters on disk: PEFT's folder, or a LoRA run's checkpoint, which has the same config. Imports no torch."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.checkpoint.hf_index import TEXT_MODEL, check_tensors, read_header
from megarl.core.errors import UserError
from megarl.core.files import read_json_object, write_json
from megarl.models.architecture import Architecture
from megarl.models.lora import EXPERTS, GATE_UP, Adapter, Lora, adaptable_modules, adapter_table, choose_modules

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
_MODULE = re.compile(r"model\.layers\.\d+\.(?P<module>.+)\.lora_[AB]\.weight")
# With any of these, PEFT computes something other than `scale * B @ A` on an unchanged base.
_OTHER_METHODS = (
    "use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias", "layer_replication",
    "trainable_token_indices", "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora",
)  # fmt: skip
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class AdapterFolder:
    """A folder that holds adapters for some base model."""

    path: Path
    lora: Lora
    is_megatron: bool

    @property
    def files(self) -> list[Path]:
        """The files that hold its tensors."""
        return sorted(self.path.glob("*.distcp")) if self.is_megatron else [self.path / ADAPTER_FILE]


def base_of(folder: Path) -> str:
    """Return the name or the path of the model that a folder's adapters belong to."""
    base = read_json_object(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UserError(f"{folder / ADAPTER_CONFIG} has no base_model_name_or_path. Write the base model's there.")
    return base


def open_adapter(folder: Path, model: Architecture, is_megatron: bool) -> AdapterFolder:
    """Check a folder's adapters against their base model, or raise UserError."""
    config = read_json_object(place := folder / ADAPTER_CONFIG)
    _check_is_plain_lora(config, place)
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if type(rank) is not int or rank < 1 or not isinstance(alpha, int | float):
        raise UserError(f"{place} needs a whole number `r` and a number `lora_alpha`.")
    alpha = float(alpha) * (math.sqrt(rank) if config.get("use_rslora") else 1)
    on_experts = [EXPERTS + name.rpartition(".")[2] for name in config.get("target_parameters") or []]
    if is_megatron:
        modules = choose_modules([*config["target_modules"], *on_experts], model)
        return AdapterFolder(folder.resolve(), Lora(rank, alpha, modules), is_megatron)
    if not (folder / ADAPTER_FILE).exists():
        raise UserError(f"{folder} has no {ADAPTER_FILE}. Save the adapter as safetensors.")
    stored = {plain_name(tensor.stored_name): tensor.shape for tensor in read_header(folder / ADAPTER_FILE)}
    # The tensors say what the config's `target_modules`, which may be a pattern, came to.
    named = {found["module"] for name in stored if (found := _MODULE.fullmatch(name))} | set(on_experts)
    lora = Lora(rank, alpha, tuple(module for module in adaptable_modules(model) if module in named))
    expected = _peft_shapes(model, lora)
    check_tensors(folder, expected, stored, "LoRA on the projections of every layer of its base model")
    return AdapterFolder(folder.resolve(), lora, is_megatron)


def write_adapter_config(folder: Path, lora: Lora, base: str) -> None:
    """Write PEFT's config. The modules have their full names, since PEFT takes a bare `up_proj` for the experts'."""
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": [module for module in lora.modules if not module.startswith(EXPERTS)],
        "target_parameters": [module for module in lora.modules if module.startswith(EXPERTS)] or None,
    }
    write_json(folder / ADAPTER_CONFIG, config)


def plain_name(stored: str) -> str:
    """Return a tensor's name in a PEFT file without PEFT's prefix, and as the text model alone would have it."""
    return stored.removeprefix(PEFT_PREFIX).replace(TEXT_MODEL, "model.")


def peft_module(adapter: Adapter, lora: Lora) -> str:
    """Return what precedes `.lora_A.weight` in a PEFT file. All of a layer's experts are stacked under one name."""
    module = adapter.module
    if module.startswith(EXPERTS):  # PEFT wraps the experts once for each of their two tensors.
        is_inner = module == EXPERTS + GATE_UP and EXPERTS + "down_proj" in lora.modules
        module = EXPERTS + "base_layer" if is_inner else EXPERTS.rstrip(".")
    return f"model.layers.{adapter.a.layer}.{module}"


def _peft_shapes(model: Architecture, lora: Lora) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for adapter in (adapter for adapters in adapter_table(model, lora).values() for adapter in adapters):
        width = lora.rank * (model.experts.count if model.experts and adapter.a.expert is not None else 1)
        shapes[f"{peft_module(adapter, lora)}.lora_A.weight"] = width, adapter.a.shape[1]
        shapes[f"{peft_module(adapter, lora)}.lora_B.weight"] = adapter.b.shape[0], width
    return shapes


def _check_is_plain_lora(config: dict[str, Any], place: Path) -> None:
    refused = [key for key in _OTHER_METHODS if config.get(key)]
    refused += ["peft_type"] * (config.get("peft_type") != "LORA") + ["bias"] * (config.get("bias", "none") != "none")
    refused += ["init_lora_weights"] * str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE)
    if refused:
        raise UserError(
            f"{place} has {refused[0]}={config.get(refused[0])}, and megarl reads only plain LoRA. Merge the adapter "
            "with PEFT's merge_and_unload, and use that model."
        )
