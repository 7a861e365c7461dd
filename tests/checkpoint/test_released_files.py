"""Models as they are released: with tensors that are not trained, in FP8, or under another `model_type`."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from megarl.checkpoint.model_folder import open_model
from megarl.cli.convert import convert
from megarl.core.errors import UserError
from tests.loop.test_families import assert_sampler_and_trainer_agree
from tests.support import oracle
from tests.support.commands import megarl, write_live_config
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import EOS, edit_config
from tests.trainer.test_checkpoints import RATES, STEPS, run

full = pytest.mark.full
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("family", ["qwen3_5_moe", pytest.param("qwen3_5", marks=full), "glm4_moe"])
def test_every_export_has_the_originals_tensors_even_once_the_original_is_gone(family, tiny, tmp_path):
    source, original = shutil.copytree(tiny(family), tmp_path / "source"), oracle.read_tensors(tiny(family))
    (source / "preprocessor_config.json").write_text("{}")
    run(tmp_path, source, {"run.steps": 2, "parallel.pp": 2}, 2)
    shutil.rmtree(source)
    config, _ = run(tmp_path, source, {"checkpoint.hf_every": 3, "parallel.tp": 2}, 2)
    shutil.copytree(tiny(family), source)
    assert_matches_oracle(config, STEPS, RATES)
    convert(str(tmp_path / "run/checkpoints/step-000004"), tmp_path / "converted", "hf")
    for export in (tmp_path / "run/hf", tmp_path / "run/snapshots/step-000003", tmp_path / "converted"):
        found = oracle.read_tensors(export)
        assert {n: (t.shape, t.dtype) for n, t in found.items()} == {n: (t.shape, t.dtype) for n, t in original.items()}
        unchanged = {name for name in original if torch.equal(found[name], original[name])}
        untrained = {name for name in original if any(word in name for word in ("visual", "mtp", "eh_proj", "e_score"))}
        assert unchanged == untrained != set() and (export / "preprocessor_config.json").exists()
    if family.startswith("qwen3_5"):
        _, loading = AutoModelForImageTextToText.from_pretrained(tmp_path / "run/hf", output_loading_info=True)
        assert not any(loading.values())


def test_the_routers_bias_stays_in_float32(tiny, tmp_path):
    def biases(folder):
        return {name: tensor for name, tensor in oracle.read_tensors(folder).items() if "e_score" in name}

    run(tmp_path, tiny("glm4_moe"), {"run.steps": 1, "model.dtype": "bfloat16"})
    convert(str(tmp_path / "run/checkpoints/step-000001"), tmp_path / "converted", "hf", dtype="bfloat16")
    for export in (tmp_path / "run/hf", tmp_path / "converted"):
        torch.testing.assert_close(biases(export), biases(tiny("glm4_moe")), rtol=0, atol=0)


def test_qwen3_5_with_a_tensor_for_each_expert_is_read_and_exported_stacked(tiny, tmp_path):
    source = shutil.copytree(tiny("qwen3_5_moe"), tmp_path / "source")
    tensors = {name: tensor.clone() for name, tensor in oracle.per_expert(oracle.read_tensors(source)).items()}
    save_file(tensors, source / "model.safetensors")
    convert(str(source), tmp_path / "out", "hf")
    torch.testing.assert_close(*map(oracle.read_tensors, (tmp_path / "out", tiny("qwen3_5_moe"))), rtol=0, atol=0)


def in_fp8(source, folder, unit=1.0):
    """Write `folder`/fp8 with other scales in every block, and `folder`/plain with the values that it stands for."""
    stored, plain = {}, oracle.read_tensors(source)
    for name, tensor in plain.items():
        stored[name] = tensor
        if "_proj" in name and tensor.ndim > 1 and not name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            *stacked, rows, columns = tensor.shape
            scales = unit * 2.0 ** -torch.randint(6, 10, (*stacked, -(-rows // 128), -(-columns // 128)))
            spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
            stored[name], stored[name + "_scale_inv"] = (tensor / spread).to(torch.float8_e4m3fn), scales
            plain[name] = stored[name].float() * spread
    for kind, tensors in (("fp8", stored), ("plain", plain)):
        save_file(tensors, shutil.copytree(source, folder / kind) / "model.safetensors", {"format": "pt"})
    edit_config(folder / "fp8", quantization_config=BLOCK_FP8)
    return folder / "fp8", folder / "plain"


WIDE = {"hidden_size": 160, "intermediate_size": 272, "moe_intermediate_size": 144}


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe"])
def test_fp8_files_convert_to_the_values_that_they_stand_for(family, tiny, tmp_path):
    fp8, plain = in_fp8(tiny(family, **WIDE), tmp_path)
    convert(str(fp8), tmp_path / "megatron", "megatron")
    convert(str(tmp_path / "megatron"), tmp_path / "hf", "hf")
    torch.testing.assert_close(*map(oracle.read_tensors, (tmp_path / "hf", plain)), rtol=0, atol=0, check_dtype=False)
    assert "quantization_config" not in json.loads((tmp_path / "hf/config.json").read_text())


def test_a_run_from_fp8_files_equals_the_oracle_on_their_values(tiny, tmp_path):
    fp8, plain = in_fp8(tiny("qwen3", **WIDE), tmp_path)
    settings = {"parallel.tp": 2, "optim.lr": 3e-4}  # A rank's shard ends within a block.
    replay(replay_config(tmp_path, fp8, settings), 2)
    assert_matches_oracle(replay_config(tmp_path, plain, settings))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "is stored as F8_E4M3"),
        (lambda tensors, name: tensors.update({name: torch.ones(1)}), "is not one float for each 128 x 128 block"),
    ],
)
def test_fp8_files_without_block_scales_are_refused(damage, message, tiny, tmp_path):
    fp8, _ = in_fp8(tiny("qwen3", **WIDE), tmp_path)
    damage(tensors := oracle.read_tensors(fp8), "model.layers.0.mlp.up_proj.weight_scale_inv")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, fp8 / "model.safetensors")
    with pytest.raises(UserError, match=message):
        open_model(fp8, "model.path")


def as_kimi(tiny, folder, unit=1.0):
    fp8, plain = in_fp8(tiny("deepseek_v3"), folder, unit)
    edit_config(fp8, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    return fp8, plain


@full
@pytest.mark.parametrize("engine", ["sglang", "local"])
def test_kimis_files_train_live_and_evaluate(engine, tiny, tmp_path):
    kimi, plain = as_kimi(tiny, tmp_path)
    megarl("train", conf := write_live_config(tmp_path, kimi), f"rollout.engine={engine}")
    assert_sampler_and_trainer_agree(tmp_path / "run", plain)
    assert type(oracle.load_hf(tmp_path / "run/hf")).__name__ == "DeepseekV3ForCausalLM"
    assert "mean@1" in megarl("eval", conf, f"rollout.engine={engine}", f"data.eval={tmp_path}/train.jsonl")


@full
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "glm4_moe", "glm4_moe_lite", "kimi_k2"])
def test_a_conversion_verifies(family, tiny, tmp_path):
    source = as_kimi(tiny, tmp_path, unit=1.2345)[0] if family == "kimi_k2" else tiny(family)
    assert "verified" in megarl("convert", source, tmp_path / "out", "--to", "megatron", "--verify")


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """Serve a folder whose shards are not named `model-*` under any name, into the folder `cache` beside it."""
    repository, cache = shutil.copytree(tiny(shard_size="50kB"), tmp_path / "repository"), tmp_path / "cache"
    for shard in list(repository.glob("model-*")):
        shard.rename(shard.with_name(shard.name.replace("model-", "layers-")))
    (index := repository / "model.safetensors.index.json").write_text(index.read_text().replace("model-", "layers-"))
    (repository / "consolidated.safetensors").touch()
    cache.mkdir()

    def download(_name, allow_patterns):
        for path in repository.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return repository


def test_a_download_takes_exactly_the_shards_that_the_index_lists(hub):
    names = {path.name for path in open_model("some/model", "model.path").path.iterdir()}
    assert names == {path.name for path in hub.iterdir()} - {"consolidated.safetensors"}


def test_a_model_without_a_tokenizer_is_refused_before_its_weights_are_downloaded(hub):
    (hub / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        open_model("some/model", "model.path", needs_tokenizer=True)
    assert not list(hub.with_name("cache").glob("*.safetensors"))


def test_the_text_models_own_end_token_stops_a_response(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    assert open_model(folder, "").stop_ids(SimpleNamespace(eos_token_id=7)) == (7, EOS)
