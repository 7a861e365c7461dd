"""The supported model families, one file each. Nothing here imports torch.

A family's file is named for its Hugging Face `model_type`, and has one function, `read(config) -> Architecture`.
It lists the model's layers, whose blocks carry their Megatron settings, weight maps and costs, and its rotary
embedding. Code outside this folder asks the `Architecture`, and never tests a family's name.
"""

import importlib
from dataclasses import replace
from typing import Any

from megarl.core.errors import nearest
from megarl.models.architecture import Architecture
from megarl.models.hf_config import HfConfig

FAMILIES = (
    "deepseek_v3",
    "glm4_moe",
    "glm4_moe_lite",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
)
# These need `trust_remote_code`, though transformers and SGLang have the same model under the other name.
_REMOTE_CODE_TYPES = {"kimi_k2": "deepseek_v3"}
# Every other value of `model_type` that a family's file reads.
_ALIASES = _REMOTE_CODE_TYPES | {"qwen3_5_text": "qwen3_5", "qwen3_5_moe_text": "qwen3_5_moe"}


def known_model_type(fields: dict[str, Any]) -> str:
    """Return the `model_type` under which transformers and SGLang have code for the model of a config.json."""
    return _REMOTE_CODE_TYPES.get(model_type := str(fields["model_type"]), model_type)


def read_architecture(fields: dict[str, Any], place: str) -> Architecture:
    """Return the architecture that a config.json describes, or raise UserError. `place` names the file."""
    config, family = HfConfig(fields, place), fields.get("model_type")
    if (family := _ALIASES.get(str(family), family)) not in FAMILIES:
        raise config.error(
            f"model_type {family!r} is not supported. The supported ones are {', '.join(FAMILIES)}; "
            f"the nearest is {nearest(family, FAMILIES)}."
        )
    architecture: Architecture = importlib.import_module(f"{__name__}.{family}").read(config)
    return replace(architecture, family=family)
