"""Running a PEFT folder's adapters beside a transformers model's linear layers. Merged, they would be rounded."""

from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from megarl.checkpoint.adapter_folder import ADAPTER_FILE, PEFT_PREFIX


def attach_adapters(model: Any, folder: Path, scale: float) -> list[RemovableHandle]:
    """Make the model's layers add the folder's adapters, and return the handles that remove them again."""
    stored = load_file(folder / ADAPTER_FILE)
    factors = {name.removeprefix(PEFT_PREFIX): t.to(model.device, model.dtype, copy=True) for name, t in stored.items()}
    handles = []
    for module in (name.removesuffix(".lora_A.weight") for name in factors if name.endswith(".lora_A.weight")):
        hook = partial(_add_update, factors[f"{module}.lora_A.weight"].T, factors[f"{module}.lora_B.weight"].T, scale)
        handles.append(model.get_submodule(module).register_forward_hook(hook))
    return handles


def _add_update(a: Tensor, b: Tensor, scale: float, _layer: Any, inputs: tuple[Tensor], outputs: Tensor) -> None:
    outputs.view(-1, b.shape[1]).addmm_(inputs[0].flatten(0, -2) @ a, b, alpha=scale)
