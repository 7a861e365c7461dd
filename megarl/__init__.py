"""Reinforcement learning for language models on Megatron-Core, SGLang and Ray.

The public Python API is what `__all__` lists, and docs/api.md describes it. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megarl.core.version import __version__ as __version__

if TYPE_CHECKING:
    from megarl.algorithms.objectives.interface import LossInputs, Objective, TokenLoss
    from megarl.config.load import load_config
    from megarl.config.methods import Needs
    from megarl.config.schema import AlgorithmConfig
    from megarl.core.errors import ServiceError, ToolError, UserError
    from megarl.core.records import Episode, Group, Row, Score, Task
    from megarl.envs.dialogue import Chat, Dialogue
    from megarl.envs.environment import Environment, Sampler

__all__ = [
    "AlgorithmConfig", "Chat", "Dialogue", "Environment", "Episode", "Group", "LossInputs", "Needs", "Objective",
    "Row", "Sampler", "Score", "ServiceError", "Task", "TokenLoss", "ToolError", "UserError", "load_config",
]  # fmt: skip

# Each name is imported on first use, from the first of these that has it. Only the last one imports torch.
_MODULES = (
    "core.errors",
    "core.records",
    "config.methods",
    "config.schema",
    "config.load",
    "envs.dialogue",
    "algorithms.objectives.interface",
)


def __getattr__(name: str) -> Any:
    """Import a public name lazily, so that `import megarl` and the command line start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'megarl' has no attribute {name!r}")
    modules = (importlib.import_module(f"megarl.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
