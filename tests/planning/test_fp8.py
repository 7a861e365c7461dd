"""Block-scaled FP8 on the servers: which weights get it, its scales, and the settings that are refused."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megarl.checkpoint.model_folder import open_architecture
from megarl.core.errors import UserError
from megarl.models.block_fp8 import FP32_SCALES, quantized_names, server_quantization
from megarl.models.families import read_architecture
from megarl.models.weight_table import hf_shapes, weight_table
from megarl.planning.fp8 import check_fp8_rollout, choose_block_scales, grid_mismatch
from megarl.weight_sync.buckets import BucketFormat
from megarl.weight_sync.fp8 import quantize_blocks
from tests.planning.shapes import DENSE, H100, MODEL, MOE


@pytest.mark.parametrize(
    ("capability", "exported", "value"), [((9, 0), None, "1"), ((9, 0), "0", "0"), ((10, 0), None, None)]
)
def test_weight_sync_uses_the_same_scales_as_transformer_engine(capability, exported, value, configure):
    with mock.patch.dict(os.environ, {FP32_SCALES: exported} if exported else {}):
        choose_block_scales(configure("fp8.recipe=blockwise"), replace(H100, capability=capability))
        assert os.environ.get(FP32_SCALES) == value
        scale = quantize_blocks(torch.full((128, 128), 3.0))[1].item()
    assert scale == pytest.approx(1 / 128 if exported else 3 / 448)


@pytest.mark.parametrize(
    ("settings", "head_dim", "message"),
    [
        ("", 128, None),
        ("fp8.first_layers_bf16=1 fp8.rollout_skip=[model.layers.0]", 128, None),
        ("fp8.recipe=tensorwise", 128, "Use blockwise"),
        ("fp8.last_layers_bf16=1", 128, "model.layers.11.mlp.down_proj.weight is in FP8 on one side only"),
        ("", 64, "several heads of 64"),
        ("parallel.tp=4", 128, "shard of 192"),
    ],
)
def test_settings_that_make_trainer_and_servers_quantize_differently_are_named(settings, head_dim, message, configure):
    config = configure(f"fp8.recipe=blockwise fp8.rollout=true {settings}")
    found = grid_mismatch(config, read_architecture(DENSE | {"head_dim": head_dim}, ""))
    assert message in found if message else found is None


def test_a_block_of_zeros_stays_finite_and_restores_to_zero():
    weight = torch.randn(256, 300).bfloat16()
    weight[:128, 128:256] = 0
    values, scales = quantize_blocks(weight)
    restored = values.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :300]
    assert scales.shape == (2, 3) and (scales > 0).all() and not restored[:128, 128:256].any()
    torch.testing.assert_close(restored, weight.float(), rtol=1 / 16, atol=1e-4)


@pytest.mark.parametrize(("model", "skip"), [(MODEL, "model.layers.1,down_proj"), (MOE, "self_attn,layers.10.mlp")])
def test_the_sender_quantizes_exactly_the_weights_that_sglang_expects(model, skip, configure, sglang_source):
    config = configure(f"fp8.rollout=true fp8.rollout_skip=[{skip}]")
    check_fp8_rollout(config, H100, model)
    names, shapes = quantized_names(model, config.fp8.rollout_skip), hf_shapes(model)
    buckets = BucketFormat.of(config, model, "bfloat16").cut(weight_table(model))
    sent = {spec.name: spec for bucket in buckets for spec in bucket.specs}
    ignored = server_quantization(model, config.fp8.rollout_skip)["ignored_layers"]
    rules = sglang_source(
        "layers/quantization/utils.py", "is_layer_skipped", "_module_path_match", "_FALLBACK_FUSED_SHARDS"
    )
    for name in (name for name in shapes if len(shapes[name]) == 2 and "embed" not in name):
        module = name.removesuffix(".weight").split(".experts.")[0] + ".experts" * (".experts." in name)
        for part, fused in (
            ("q_proj", "qkv_proj"),
            ("k_proj", "qkv_proj"),
            ("v_proj", "qkv_proj"),
            (".up_proj", ".gate_up_proj"),
        ):
            module = module if module.endswith(fused) else module.replace(part, fused)
        is_quantized = not rules.is_layer_skipped(module, ignored)
        assert (sent[name].dtype == "float8_e4m3fn") == (f"{name}_scale_inv" in sent) == is_quantized, name
    assert 0 < len(names) < len(quantized_names(model, None))


FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}


@pytest.mark.parametrize("skip", ["null", "[model.layers.3,model.layers.4]"])
@pytest.mark.parametrize("name", ["Qwen3.5-27B", "Qwen3.5-35B-A3B", "GLM-4.7-Flash", "DeepSeek-V3"])
def test_sglang_expects_the_same_of_linear_and_latent_attention(name, skip, configure, sglang_source, sample_data):
    model = open_architecture(str(sample_data / "more-models" / name), "")
    model = replace(model, layers=model.layers[:6])
    config = configure(f"fp8.rollout=true fp8.recipe=blockwise fp8.rollout_skip={skip}")
    check_fp8_rollout(config, H100, model)
    assert skip != "null" or grid_mismatch(config, model) is None
    quantization = server_quantization(model, config.fp8.rollout_skip)
    ignored = sglang_source("layers/quantization/fp8.py", "Fp8Config.from_config").from_config(_Fields(), quantization)
    rules = sglang_source(
        "layers/quantization/utils.py", "is_layer_skipped", "_module_path_match", "_FALLBACK_FUSED_SHARDS"
    )
    quantized = quantized_names(model, config.fp8.rollout_skip)
    for tensor in (tensor for tensor in hf_shapes(model) if "proj" in tensor):
        parent, part = tensor.removesuffix(".weight").rsplit(".", 1)
        part = next((fused for fused, parts in FUSED.items() if part in parts), part)
        module = parent.partition(".experts.")[0] + ".experts" if ".experts." in tensor else f"{parent}.{part}"
        module = module.replace("model.", "model.language_model.") if model.files.has_vision else module
        # SGLang's file for GLM-4.7-Flash does not pass on which modules it fuses.
        assert rules.is_layer_skipped(module, ignored, {} if "GLM" in name else FUSED) != (tensor in quantized), tensor


class _Fields:
    """Stands in for SGLang's `Fp8Config`, and gives only the list of modules that it skips."""

    def get_from_keys(self, config, keys):
        return config[keys[0]]

    def get_from_keys_or(self, config, keys, default):
        return config.get(keys[0], default)

    def __call__(self, ignored_layers, **_):
        return ignored_layers


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rollout.tp=4", "down_proj.weight is 192 wide.*add mlp"),
        ("fp8.rollout_skip=[k_proj]", "which SGLang fuses"),
        ("fp8.rollout_skip=[layer.0]", "no projection is in layer.0"),
    ],
)
def test_unaligned_shards_and_half_skipped_layers_are_refused(settings, message, configure):
    with pytest.raises(UserError, match=message):
        check_fp8_rollout(configure(f"fp8.rollout=true {settings}"), H100, MODEL)


def test_whole_experts_keep_their_blocks_on_a_wide_server(configure):
    settings = "fp8.rollout=true fp8.rollout_skip=[self_attn] rollout.tp=8"
    with pytest.raises(UserError, match=r"experts.0.down_proj.weight is 64 wide.*raise rollout.ep"):
        check_fp8_rollout(configure(f"{settings} rollout.ep=2"), H100, MOE)
    check_fp8_rollout(configure(f"{settings} rollout.ep=4"), H100, MOE)
