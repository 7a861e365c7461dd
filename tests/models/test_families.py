"""Reading a config.json as transformers does, and refusing one that megarl would compute differently."""

import ast
import json
from dataclasses import astuple

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.config.schema import ParallelConfig
from megarl.core.errors import UserError
from megarl.models.families import FAMILIES, known_model_type, read_architecture
from megarl.models.kernels import Kernels
from megarl.models.rope import rotation
from megarl.models.weight_table import HF_HEAD, count_parameters, hf_shapes
from megarl.planning.layout import plan_layout
from tests.support.commands import ROOT
from tests.support.oracle import per_expert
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
QWEN3_5 = BASE | {
    "model_type": "qwen3_5_text", "num_key_value_heads": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_conv_kernel_dim": 4,
}  # fmt: skip
GLM = BASE | {
    "model_type": "glm4_moe", "head_dim": 8, "n_routed_experts": 16, "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}  # fmt: skip
LATENT = GLM | {
    "model_type": "deepseek_v3", "num_key_value_heads": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8, "v_head_dim": 8,
}  # fmt: skip
YARN = {"type": "yarn", "factor": 4.0}


def assert_reads_as_transformers(fields):
    ours = read_architecture(fields, "test")
    config = AutoConfig.for_model(**fields | {"model_type": known_model_type(fields)}).get_text_config()
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(config)
    assert count_parameters(ours) == theirs.num_parameters()
    stored = {name: tuple(tensor.shape) for name, tensor in per_expert(theirs.state_dict()).items()}
    assert hf_shapes(ours) == {name: shape for name, shape in stored.items() if name != HF_HEAD or not ours.tied}
    if sigmoid := ours.experts and ours.experts.sigmoid:
        assert astuple(sigmoid) == (config.n_group, config.topk_group, config.routed_scaling_factor)
    if scale := getattr(ours.layers[0].attention, "softmax_scale", None):
        assert scale == pytest.approx(theirs.model.layers[0].self_attn.scaling, rel=1e-12)
    assert (ours.context, ours.norm_epsilon) == (config.max_position_embeddings, config.rms_norm_eps)
    positions = torch.tensor([0, 1, 5, 100])
    cos, _ = type(theirs.model.rotary_emb)(config)(
        torch.zeros(1), positions.expand(3, 1, 4) if ours.linear_attention else positions[None]
    )
    torch.testing.assert_close(rotation(ours, positions, torch.float32, fused=False).cos[:, 0], cos[0])
    return ours


def _megatron_sizes(architectures):
    from megarl.models.megatron_config import transformer_config

    layouts = [plan_layout(ParallelConfig(tp=2, pp=2), model, 8, on_gpu=True) for model in architectures]
    pairs = zip(architectures, layouts, strict=True)
    configs = [transformer_config(*pair, torch.bfloat16, True, Kernels()) for pair in pairs]
    return [(config.num_layers, config.num_query_groups, config.num_moe_experts) for config in configs]


def test_published_configs_are_read_as_transformers_reads_them(sample_data):
    configs = [json.loads(path.read_text()) for path in sorted(sample_data.glob("models/*/config.json"))]
    assert {config["model_type"] for config in configs} == {"llama", "qwen2", "qwen3", "qwen3_moe"}
    (sizes,) = run_ranks(1, _megatron_sizes, [assert_reads_as_transformers(config) for config in configs])
    assert sizes == [(c["num_hidden_layers"], c["num_key_value_heads"], c.get("num_experts")) for c in configs]


def test_the_newer_published_configs_are_read_as_transformers_reads_them(sample_data):
    configs = [json.loads(path.read_text()) for path in sorted(sample_data.glob("more-models/*/config.json"))]
    models = [assert_reads_as_transformers(config) for config in configs]
    assert {model.family for model in models} == set(FAMILIES) - {"llama", "qwen2", "qwen3"}
    (sizes,) = run_ranks(1, _megatron_sizes, models)
    assert [layers for layers, *_ in sizes] == [
        config.get("text_config", config)["num_hidden_layers"] for config in configs
    ]


@pytest.mark.parametrize(
    "fields",
    [BASE, MOE, QWEN3_5, GLM, LATENT, LATENT | {"model_type": "glm4_moe_lite"}]
    + [BASE | {"model_type": family} for family in ("qwen2", "qwen3")],
)
def test_absent_fields_take_transformers_defaults(fields):
    assert assert_reads_as_transformers(fields).family == fields["model_type"].removesuffix("_text")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (QWEN3_5 | {"attention_bias": True}, "attention_bias=True is not supported"),
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate=False is not supported"),
        (QWEN3_5 | {"layer_types": ["full_attention"] * 7}, "layer_types must be"),
        (QWEN3_5 | {"linear_num_value_heads": 6}, "must divide linear_num_value_heads"),
        ({"model_type": "qwen3_5"}, "text_config is missing"),
        (
            {
                "model_type": "qwen3_5",
                "tie_word_embeddings": True,
                "text_config": QWEN3_5 | {"tie_word_embeddings": False},
            },
            "Make them agree",
        ),
        (GLM | {"norm_topk_prob": False}, "norm_topk_prob=False is not supported"),
        (GLM | {"n_group": 3}, "equal groups"),
        (GLM | {"partial_rotary_factor": 0.4}, "an even number"),
        (GLM | {"rope_scaling": YARN | {"mscale": 1, "mscale_all_dim": 1}}, "mscale is not supported"),
        (LATENT | {"attention_bias": True}, "attention_bias=True is not supported"),
        (LATENT | {"scoring_func": "softmax"}, "scoring_func='softmax' is not supported"),
        (LATENT | {"rope_scaling": YARN | {"mscale_all_dim": 1}}, "mscale_all_dim is not supported"),
        (LATENT | {"rope_scaling": YARN | {"type": "linear"}}, "only yarn is"),
        (LATENT | {"model_type": "glm4_moe_lite", "first_k_dense_replace": 2}, "mlp_layer_types must be"),
    ],
)
def test_configs_that_the_libraries_would_not_compute_alike_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        read_architecture(fields, "config.json")


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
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
def test_fields_that_change_the_computation_are_refused(change):
    with pytest.raises(UserError, match=r"config\.json: .*(not supported|must be)"):
        read_architecture(MOE | change, "config.json")


def test_an_unknown_family_is_refused_with_the_nearest_one():
    with pytest.raises(UserError, match=r"'qwen3_next' is not supported.*llama.*the nearest is qwen3"):
        read_architecture(BASE | {"model_type": "qwen3_next"}, "config.json")


def test_every_file_in_the_families_folder_is_registered():
    assert {path.stem for path in (ROOT / "megarl/models/families").glob("*.py")} == {"__init__", *FAMILIES}


def mentions_of_families(source):
    """Return the lines that hold a family's name or the start of one, or that import a family's module."""
    nodes = list(ast.walk(ast.parse(source)))
    # Writing a config.json, as the doctor's trial run does, tests nothing.
    written = [
        value
        for node in nodes
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if getattr(key, "value", None) == "model_type"
    ]

    def is_mention(node):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parts = {*(getattr(node, "module", None) or "").split(".")}
            parts |= {part for alias in node.names for part in alias.name.split(".")}
            return "families" in parts and not parts.isdisjoint(FAMILIES)
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str) and len(node.value) >= 4
        return is_text and node not in written and any(family.startswith(node.value) for family in FAMILIES)

    return sorted(node.lineno for node in nodes if is_mention(node))


def test_no_code_outside_the_families_folder_names_a_family():
    planted = 'a = model.family == "qwen2"\nb = name.startswith("qwen")\nfrom megarl.models.families import llama'
    assert mentions_of_families(planted) == [1, 2, 3]
    files = [path for path in (ROOT / "megarl").rglob("*.py") if path.parent.name != "families"]
    assert {path.name: lines for path in files if (lines := mentions_of_families(path.read_text()))} == {}
