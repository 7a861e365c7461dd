"""Reinforcement learning for language models on Megatron-Core, SGLang and Ray.

The public Python API is what `__all__` lists. Every other module is internal.
"""

from megarl.config.load import load_config
from megarl.errors import UserError

__version__ = "0.1.0"
__all__ = ["UserError", "load_config"]
