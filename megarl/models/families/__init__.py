"""The supported model families, one file each. Nothing here imports torch.

A family's file is named for its Hugging Face `model_type`, and has one function, `read(config) -> Architecture`.
It lists the model's layers, whose blocks carry their Megatron settings, weight maps and costs, and its rotary
embedding. Code outside this folder asks the `Architecture`, and never tests a family's name.
"""

import importlib
from typing import Any

from megarl.core.errors import nearest
from megarl.models.architecture import Architecture
from megarl.models.hf_config import HfConfig

FAMILIES = (
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)


def read_architecture(fields: dict[str, Any], place: str) -> Architecture:
    """Return the architecture that a config.json describes, or raise UserError. `place` names the file."""
    config, family = HfConfig(fields, place), fields.get("model_type")
    if family not in FAMILIES:
        raise config.error(
            f"model_type {family!r} is not supported. The supported ones are {', '.join(FAMILIES)}; "
            f"the nearest is {nearest(family, FAMILIES)}."
        )
    architecture: Architecture = importlib.import_module(f"{__name__}.{family}").read(config)
    return architecture
