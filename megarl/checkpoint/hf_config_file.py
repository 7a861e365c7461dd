"""The config.json that goes with weights that megarl writes or pushes. Imports no torch."""

from typing import Any

from megarl.models.families import known_model_type

_DTYPE_KEYS = ("torch_dtype", "dtype")  # Older versions of transformers need the first.


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config for weights that are not quantized, in a folder that has no code of its own."""
    dropped = [key for key in ("quantization_config", "auto_map") if config.get(key)]
    kept = {key: value for key, value in config.items() if key not in dropped}
    return kept | {"model_type": known_model_type(config)}


def has_plain_config(config: dict[str, Any]) -> bool:
    """Return whether transformers and SGLang would build the model that the trainer has from this config."""
    return not config.get("quantization_config") and known_model_type(config) == config["model_type"]


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return the config with its dtype changed, under the keys that it already uses."""
    if isinstance(text := config.get("text_config"), dict) and any(key in text for key in _DTYPE_KEYS):
        config = config | {"text_config": with_dtype(text, dtype)}
    return config | dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS[:1], dtype)
