"""From config.json to an architecture, a layout and a Megatron config."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.config.schema import ParallelConfig
from megarl.core.errors import UserError
from megarl.models.families import read_architecture
from megarl.models.kernels import Kernels
from megarl.models.rope import rotation
from megarl.models.weight_table import hf_shapes
from megarl.planning.layout import plan_layout
from tests.support.ranks import run_ranks

BASE = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 7,
    "num_attention_heads": 32,
}
MOE = BASE | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 8}


def assert_reads_as_transformers(fields):
    ours = read_architecture(fields, "test")
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(config := AutoConfig.for_model(**fields))
    assert sum(torch.Size(shape).numel() for shape in hf_shapes(ours).values()) == theirs.num_parameters()
    assert (ours.context, ours.norm_epsilon) == (config.max_position_embeddings, config.rms_norm_eps)
    positions = torch.tensor([0, 1, 5, 100])
    cos, _ = type(theirs.model.rotary_emb)(config)(torch.zeros(1), positions[None])
    torch.testing.assert_close(rotation(ours, positions, torch.float32, fused=False).cos[:, 0], cos[0])
    return ours


def _megatron_sizes(architectures):
    from megarl.models.megatron_model import transformer_config

    layouts = [plan_layout(ParallelConfig(tp=2, pp=2), model, 8, on_gpu=True) for model in architectures]
    pairs = zip(architectures, layouts, strict=True)
    configs = [transformer_config(*pair, torch.bfloat16, True, Kernels()) for pair in pairs]
    return [(config.num_layers, config.num_query_groups, config.num_moe_experts) for config in configs]


def test_published_configs(sample_data):
    configs = [json.loads(path.read_text()) for path in sorted(sample_data.glob("models/*/config.json"))]
    assert {config["model_type"] for config in configs} == {"llama", "qwen2", "qwen3", "qwen3_moe"}
    (sizes,) = run_ranks(1, _megatron_sizes, [assert_reads_as_transformers(config) for config in configs])
    assert sizes == [(c["num_hidden_layers"], c["num_key_value_heads"], c.get("num_experts")) for c in configs]


@pytest.mark.parametrize("fields", [BASE, BASE | {"model_type": "qwen2"}, BASE | {"model_type": "qwen3"}, MOE])
def test_absent_fields_take_transformers_defaults(fields):
    assert assert_reads_as_transformers(fields).family == fields["model_type"]


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"attention_dropout": 0.1},
        {"use_sliding_window": True},
        {"layer_types": ["sliding_attention"]},
        {"mlp_only_layers": [0]},
        {"decoder_sparse_step": 2},
        {"quantization_config": {"quant_method": "fp8"}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 4}},
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
        {"architectures": ["Qwen3MoeForSequenceClassification"]},
        {"hidden_size": None},
    ],
)
def test_fields_that_change_the_arithmetic_are_refused(change):
    with pytest.raises(UserError, match=r"config\.json: .*(not supported|must be)"):
        read_architecture(MOE | change, "config.json")


@pytest.mark.parametrize(
    ("sizes", "stages"), [({"pp": 2}, (4, 3)), ({"pp": 3}, (2, 3, 2)), ({"pp": 2, "vpp": 2}, (2, 2, 2, 1))]
)
def test_spare_layers_avoid_the_last_stage(sizes, stages):
    assert plan_layout(ParallelConfig(**sizes), read_architecture(BASE, ""), None, False).stage_layers == stages


@pytest.mark.parametrize(
    ("sizes", "ranks", "message"),
    [
        ({"ep": 3}, None, "Valid: 1, 2, 4, 8"),
        ({"ep": 4}, 2, "multiple of 4 ranks"),
        ({"tp": 2, "sequence_parallel": False}, None, "need parallel.sequence_parallel"),
        ({"sequence_parallel": True}, None, "parallel.tp, which is 1"),
        ({"vpp": 2}, None, "needs a pipeline"),
        ({"dp": 3}, 2, "Use 2 or auto"),
    ],
)
def test_layouts_that_do_not_fit(sizes, ranks, message):
    with pytest.raises(UserError, match=message):
        plan_layout(ParallelConfig(**sizes), read_architecture(MOE, ""), ranks, False)
