"""Qwen3.5 with experts: Qwen3.5's attention, and in every layer a mixture of experts with a gated shared one."""

from megarl.models.architecture import Architecture
from megarl.models.blocks.mlp import MixtureOfExperts, SharedExpert
from megarl.models.families.qwen3_5 import read_with_mlp
from megarl.models.hf_config import HfConfig


def read(config: HfConfig) -> Architecture:
    """Return the architecture that a Qwen3.5-MoE config.json describes."""
    return read_with_mlp(config, "Qwen3_5Moe", _experts)


def _experts(config: HfConfig) -> MixtureOfExperts:
    config.set_defaults(norm_topk_prob=True)
    config.require(norm_topk_prob=True)  # transformers always normalizes, and SGLang follows the field.
    shared = SharedExpert(config.size("shared_expert_intermediate_size"), "shared_expert", is_gated=True)
    return config.experts(config.size("num_experts"), shared=shared)
