"""The Transformer Engine spec, on a real build of it. `make test-te` runs these."""

import importlib.util
import json
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import torch

from megarl.checkpoint.model_folder import open_model
from megarl.config.schema import ParallelConfig
from megarl.launch.devices import describe_machine
from megarl.models.block_fp8 import FP32_SCALES
from megarl.models.kernels import Kernels
from megarl.planning.hardware import FP8_RECIPES, FP8_TOKEN_MULTIPLE
from megarl.planning.layout import plan_layout
from tests.support import oracle
from tests.support.commands import megarl, write_live_config
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.kernels import use_kernels
from tests.support.ranks import replay, run_ranks
from tests.support.tiny import FAMILIES, read_jsonl

pytestmark = [
    pytest.mark.te,
    pytest.mark.skipif(not importlib.util.find_spec("transformer_engine"), reason="run `make test-te`"),
]
TE = {"te": True, "varlen_attention": True, "fused_accumulation": True}
ALIGNED = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
RECIPE_CLASSES = ("TEDelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling")


@pytest.fixture(autouse=True)
def ranks_import_te(monkeypatch):
    monkeypatch.setenv("MEGARL_TEST_TE", "1")


def with_kernels(choices, stop):
    from megarl.models import megatron_config
    from tests.support.te_on_cpu import REFERENCE_FP8, swap_kernels

    swap_kernels()
    use_kernels(choices, stop)
    options = megatron_config._kernel_options
    megatron_config._kernel_options = lambda kernels: options(kernels) | {"fp8_quantizer_factory": REFERENCE_FP8}


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        *((family, 1, {}) for family in FAMILIES),
        ("qwen3", 2, {"parallel.tp": 2, "parallel.sequence_parallel": True}),
        ("llama", 2, {"parallel.pp": 2, "train.recompute": "full", "algorithm.advantage": "gae"}),
        ("qwen3_moe", 2, {"parallel.ep": 2, "parallel.cp": 2, "parallel.overlap": True, "train.max_tokens": 12}),
        ("qwen3_5_moe", 2, {"parallel.tp": 2, "train.recompute": "full"}),
        ("qwen3_5", 2, {"parallel.tp": 2, "parallel.sequence_parallel": False}),
        ("deepseek_v3", 2, {"parallel.tp": 2}),
    ],
)
def test_the_update_equals_the_oracles(family, ranks, settings, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family), settings)
    replay(config, ranks, partial(with_kernels, TE))
    assert_matches_oracle(config)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"parallel.tp": 2}),
        ("llama", {"parallel.pp": 2, "train.recompute": "full", "algorithm.advantage": "gae"}),
        ("qwen3_5_moe", {"parallel.tp": 2, "algorithm.kl_coef": 0.1}),
        ("deepseek_v3", {"parallel.ep": 2, "parallel.overlap": True}),
    ],
)
def test_lora_equals_pefts(family, settings, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family), settings | {"lora.rank": 4, "lora.alpha": 6})
    replay(config, 2, partial(with_kernels, TE | {"fused_accumulation": False}))
    assert_matches_oracle(config)


def test_attention_biases_equal_the_oracles(tiny, tmp_path):
    settings = {"parallel.tp": 2, "parallel.sequence_parallel": True}
    replay(
        config := replay_config(tmp_path, tiny("qwen3", attention_bias=True), settings), 2, partial(with_kernels, TE)
    )
    assert_matches_oracle(config)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "qwen3_5_moe", "deepseek_v3"])
@pytest.mark.parametrize("specs", [(TE, {}), ({}, TE)], ids=["te to local", "local to te"])
def test_a_run_resumes_on_the_other_spec(family, specs, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family))
    replay(replace(config, run=replace(config.run, steps=1)), 1, partial(with_kernels, specs[0]))
    assert any("resuming" in getattr(event, "text", "") for event in replay(config, 1, partial(with_kernels, specs[1])))
    assert_matches_oracle(config)


def build_with_each_recipe(folder):
    from megatron.core.fp8_utils import get_fp8_context, get_fp8_recipe

    from megarl.checkpoint.loading import load_model
    from megarl.models.megatron_model import initialize_groups
    from tests.support.te_on_cpu import swap_kernels

    swap_kernels(capability=(10, 0))
    layout, built = plan_layout(ParallelConfig(), folder.architecture, 1, on_gpu=False), []
    initialize_groups(layout, timedelta(minutes=3))
    for recipe in FP8_RECIPES:
        kernels = Kernels(te=True, fp8_recipe=recipe, bf16_layers=(0, 0) if recipe == "delayed" else (1, 2))
        model = load_model(folder, layout, torch.bfloat16, torch.device("cpu"), kernels=kernels)
        in_fp8 = [type(get_fp8_context(model.config, layer)).__name__ != "nullcontext" for layer in range(4)]
        attention = model.chunks[0].decoder.layers[-1].self_attention
        qkv = getattr(attention, "linear_qkv", None) or attention.kv_proj
        built.append((type(te_recipe := get_fp8_recipe(model.config)).__name__, in_fp8, type(qkv).__name__))
        if recipe == "delayed":
            assert (te_recipe.amax_history_len, te_recipe.amax_compute_algo) == (1024, "max")
    return built


@pytest.mark.parametrize("family", FAMILIES)
def test_every_recipe_builds(family, tiny):
    sizes = {} if family.startswith(("qwen3_5", "deepseek", "glm4_moe_lite")) else ALIGNED
    (built,) = run_ranks(1, build_with_each_recipe, open_model(tiny(family, **sizes), ""))
    layers = [[True] * 4] + [[False, True, False, False]] * 3
    linear = (
        "TEColumnParallelLinear" if family in ("deepseek_v3", "glm4_moe_lite") else "TELayerNormColumnParallelLinear"
    )
    assert built == [(*pair, linear) for pair in zip(RECIPE_CLASSES, layers, strict=True)]


PUSH_AGAINST_TE = """
import sys, torch
from megarl.config.schema import Config, Fp8Config
from megarl.planning.fp8 import choose_block_scales
from megarl.planning.hardware import Machine
from megarl.weight_sync.fp8 import quantize_blocks

choose_block_scales(Config(fp8=Fp8Config(recipe="blockwise")), Machine(capability=(9, 0)))
import transformer_engine.pytorch
from transformer_engine.common.recipe import Float8BlockScaling
from transformer_engine.pytorch.custom_recipes.reference_current_scaling import CurrentScalingQuantizerRef

rule = Float8BlockScaling().fp8_quant_fwd_weight
assert rule.power_2_scale == (sys.argv[1] == "0")
reference = CurrentScalingQuantizerRef(torch.float8_e4m3fn, pow_2_scales=rule.power_2_scale, eps=rule.amax_epsilon)
weight = (torch.randn(512, 384) * torch.logspace(-6, 1, 512)[:, None]).bfloat16()
weight[:128, :128] = 0
values, scales = quantize_blocks(weight)
values = values.view(torch.uint8)
for row in range(4):
    for column in range(3):
        block = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
        expected = reference.quantize(weight[block].contiguous())
        assert torch.equal(values[block], expected.data.view(torch.uint8)) and scales[row, column] == expected.scale
"""


@pytest.mark.parametrize("exported", ["", "0"])
def test_pushed_blocks_are_bit_for_bit_those_of_tes_reference_quantizer(exported):
    """In a new process, since Transformer Engine reads its variable when it is imported."""
    megarl(exported, program=("-c", PUSH_AGAINST_TE), environment={FP32_SCALES: exported} if exported else {})


def in_reference_fp8(stop):
    # The reference recipe's matmul ignores `out` and `accumulate`, unlike those of the four real recipes.
    with_kernels(TE | {"fp8_recipe": "custom", "fp8_format": "hybrid", "fused_accumulation": False}, stop)
    # fp8.recipe must be None on a CPU, so give None the padding that FP8 matmuls need.
    FP8_TOKEN_MULTIPLE[None] = FP8_TOKEN_MULTIPLE["tensorwise"]


def test_training_through_the_reference_fp8_recipe(tiny, tmp_path):
    config = replay_config(tmp_path, tiny("qwen3", **ALIGNED), {"train.minibatch_rows": "null"}, STEPS[:1])
    replay(config, 1, in_reference_fp8)
    ours, theirs = (
        oracle.saved_moments(tmp_path / "run/checkpoints/step-000001"),
        oracle.train(config, STEPS[:1]).moments,
    )
    ours, theirs = (torch.cat([side[name].flatten() for name in theirs]) for side in (ours, theirs))
    assert 0.01 < (ours - theirs).norm() / theirs.norm() < 0.3, "FP8 is in use, and the gradient is near"


def test_the_commands_work_on_a_cpu_where_te_is_installed(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny("qwen3_moe"))
    assert describe_machine().has_te and json.loads(megarl("plan", conf, "--json"))["parameters"] > 0
    megarl("train", conf, "run.steps=1")
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["train/grad_norm"] > 0
    assert "verified" in megarl(
        "convert", tmp_path / "run/checkpoints/step-000001", tmp_path / "hf", "--to=hf", "--verify"
    )
