"""`megarl quantize`, against the code with which SGLang loads its output."""

import json
from types import SimpleNamespace

import pytest
import torch

from tests.support.commands import megarl
from tests.support.oracle import read_tensors
from tests.support.tiny import write_jsonl

LOADER = "layers/quantization/modelopt_quant.py"


@pytest.fixture
def sglang_linear(sglang_source):
    """Return a function that gives the parameters which SGLang's FP8 linear layer registers for a weight's shape."""
    source = sglang_source(LOADER, "ModelOptFp8LinearMethod.create_weights", "_make_per_tensor_scale_parameter")

    def parameter(data, **_):  # SGLang's own parameter classes add only tensor-parallel loading.
        return torch.nn.Parameter(data, requires_grad=False)

    source.create_weights.__globals__.update(
        torch=torch, ModelWeightParameter=parameter, PerTensorScaleParameter=parameter, set_weight_attrs=lambda *_: None
    )

    def parameters(quant_config, rows, columns):
        layer, method = torch.nn.Module(), SimpleNamespace(quant_config=quant_config)
        source.create_weights(method, layer, columns, [rows], columns, rows, torch.bfloat16)
        return dict(layer.named_parameters())

    return parameters


@pytest.mark.parametrize(
    "family", ["qwen2", *(pytest.param(f, marks=pytest.mark.full) for f in ("qwen3_moe", "glm4_moe"))]
)
def test_the_export_fills_exactly_the_parameters_of_sglangs_fp8_layers(
    family, tiny, tmp_path, sglang_source, sglang_linear
):
    data = write_jsonl(tmp_path / "p.jsonl", [{"prompt": f"Question {n}"} for n in range(9)])
    output = megarl("quantize", tiny(family), tmp_path / "out", "--data", data, "--new-tokens=8", "--json")
    result = json.loads(output.splitlines()[-1])
    assert result["bytes"] < result["bytes_before"] / 2 and 0 < result["logprob_shift"]["mean"] < 0.1

    written = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    quant_config = sglang_source(LOADER, "ModelOptFp8Config.from_config").from_config(SimpleNamespace, written)
    assert written["quant_method"] == "modelopt" and "lm_head" in quant_config.exclude_modules

    before, after = read_tensors(tiny(family)), read_tensors(tmp_path / "out")
    expected_names = set(before)
    projections = [name for name in before if name.endswith("_proj.weight") and "eh_proj" not in name]  # Not MTP's.
    for module in (name.removesuffix(".weight") for name in projections):
        original, loaded = before[f"{module}.weight"], {}
        for name, parameter in sglang_linear(quant_config, *original.shape).items():
            expected_names.add(f"{module}.{name}")
            loaded[name] = after[f"{module}.{name}"]
            assert (loaded[name].dtype, torch.atleast_1d(loaded[name]).shape) == (parameter.dtype, parameter.shape)
        assert loaded["weight"].dtype == torch.float8_e4m3fn and loaded["input_scale"] > 0
        torch.testing.assert_close(loaded["weight"].float() * loaded["weight_scale"], original, rtol=0.075, atol=1e-4)
    assert set(after) == expected_names


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v3"])
def test_linear_and_latent_attention_are_refused(family, tiny, tmp_path):
    assert "supports only grouped-query attention" in megarl("quantize", tiny(family), tmp_path / "out", status=2)
