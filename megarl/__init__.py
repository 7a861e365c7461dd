"""Reinforcement learning for language models on Megatron-Core, SGLang and Ray.

The public Python API is what `__all__` lists, and docs/api.md describes it. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megarl.core.version import __version__ as __version__

if TYPE_CHECKING:
    from megarl.algorithms.advantages.interface import EpisodeInfo
    from megarl.algorithms.objectives.interface import LossInputs, Objective, TokenLoss
    from megarl.api.calls import TrainingResult, evaluate, train
    from megarl.config.load import load_config
    from megarl.config.methods import Needs
    from megarl.config.plugin_settings import declare_settings
    from megarl.config.schema import AlgorithmConfig
    from megarl.core.errors import Preempted, RunError, ServiceError, ToolError, UserError
    from megarl.core.records import Episode, Group, Row, Score, Task
    from megarl.core.task_state import Candidates
    from megarl.envs.dialogue import Chat, Dialogue
    from megarl.envs.environment import Environment, Sampler

__all__ = [
    "AlgorithmConfig", "Candidates", "Chat", "Dialogue", "Environment", "Episode", "EpisodeInfo", "Group", "LossInputs",
    "Needs", "Objective", "Preempted", "Row", "RunError", "Sampler", "Score", "ServiceError", "Task", "TokenLoss",
    "ToolError", "TrainingResult", "UserError", "declare_settings", "evaluate", "load_config", "train",
]  # fmt: skip

# Each name is imported on first use, from the first of these that has it. Only the last one imports torch.
_MODULES = (
    "core.errors",
    "core.records",
    "core.task_state",
    "config.methods",
    "config.schema",
    "config.load",
    "config.plugin_settings",
    "algorithms.advantages.interface",
    "api.calls",
    "envs.environment",
    "envs.dialogue",
    "algorithms.objectives.interface",
)


def __getattr__(name: str) -> Any:
    """Import a public name lazily, so that `import megarl` and the command line start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'megarl' has no attribute {name!r}")
    modules = (importlib.import_module(f"megarl.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
