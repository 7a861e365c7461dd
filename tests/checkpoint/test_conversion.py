"""Converting between Hugging Face and Megatron format."""

import json
import os
import resource
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.checkpoint.model_folder import open_model
from megarl.cli.convert import convert
from megarl.core.errors import RunError, UserError
from tests.support import oracle
from tests.support.commands import megarl
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay, run_ranks
from tests.support.tiny import FAMILIES, edit_config


def assert_same_tensors(first, second):
    torch.testing.assert_close(oracle.read_tensors(first), oracle.read_tensors(second), rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_there_and_back_is_bit_exact(family, dtype, tiny, tmp_path):
    source = tiny(family, dtype=dtype, shard_size="20kB")
    convert(str(source), tmp_path / "megatron", "megatron", shard_mb=0.03)
    convert(str(tmp_path / "megatron"), tmp_path / "hf", "hf", shard_mb=0.03)
    assert_same_tensors(source, tmp_path / "hf")
    assert len(list(tmp_path.glob("hf/*.safetensors"))) > 1 and len(list(tmp_path.glob("megatron/*.distcp"))) > 1
    for name in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / "hf" / name).read_bytes() == (source / name).read_bytes()
    torch.testing.assert_close(*(oracle.load_hf(folder).state_dict() for folder in (source, tmp_path / "hf")))


@pytest.mark.full
def test_a_published_model_there_and_back(tmp_path):
    name = "HuggingFaceTB/SmolLM2-360M-Instruct"
    assert "verified" in megarl("convert", name, tmp_path / "megatron", "--to", "megatron", "--verify")
    megarl("convert", tmp_path / "megatron", tmp_path / "hf", "--to", "hf")
    assert_same_tensors(open_model(name, "").path, tmp_path / "hf")


def test_the_scripts_verify_and_change_the_dtype_in_the_configs_own_spelling(tiny, tmp_path):
    source = shutil.copytree(tiny("qwen3_moe"), tmp_path / "source")
    edit_config(source, remove=["rope_parameters", "dtype"], rope_theta=1e6, torch_dtype="float32")
    megarl(source, tmp_path / "megatron", program=["tools/convert_hf_to_megatron.py"])
    options = ["--dtype", "bfloat16", "--verify"]
    assert "verified" in megarl(
        tmp_path / "megatron", tmp_path / "hf", *options, program=["tools/convert_megatron_to_hf.py"]
    )
    assert {tensor.dtype for tensor in oracle.read_tensors(tmp_path / "hf").values()} == {torch.bfloat16}
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (source, tmp_path / "hf"))
    assert after == before | {"torch_dtype": "bfloat16"}


def _convert_with_swapped_heads(source, destination):
    from megarl.checkpoint import convert as converter

    torch.distributed.destroy_process_group()
    read_whole = converter.read_whole
    converter.read_whole = lambda reader, w: read_whole(reader, w).roll(8 * ("qkv" in w.name and w.layer == 2), 0)
    convert(str(source), destination, "megatron", verify=True)


def test_verifying_catches_one_misplaced_tensor(tiny, tmp_path):
    with pytest.raises(RunError, match="logits differ"):
        run_ranks(1, _convert_with_swapped_heads, tiny(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_stacked_experts_are_read(tiny, tmp_path):
    stacked = shutil.copytree(tiny("qwen3_moe"), tmp_path / "stacked")
    save_file(oracle.load_hf(tiny("qwen3_moe")).state_dict(), stacked / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in oracle.read_tensors(stacked)
    convert(str(stacked), tmp_path / "hf", "hf")
    assert_same_tensors(tiny("qwen3_moe"), tmp_path / "hf")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("llama", {"tp": 2, "pp": 2}), pytest.param("qwen3_moe", {"tp": 2, "ep": 4}, marks=pytest.mark.full)],
)
def test_a_converted_folder_trains_and_its_checkpoint_converts(family, sizes, tiny, tmp_path):
    convert(str(tiny(family)), tmp_path / "megatron", "megatron")
    config = replay_config(tmp_path, tmp_path / "megatron", {f"parallel.{k}": v for k, v in sizes.items()})
    replay(config, 4)
    config.model.path = str(tiny(family))
    assert_matches_oracle(config)
    convert(str(tmp_path / "run/checkpoints/step-000002"), tmp_path / "hf", "hf")
    assert_same_tensors(tmp_path / "run/hf", tmp_path / "hf")


def _megatrons_loader_agrees(source, converted):
    from datetime import timedelta

    from megatron.core import dist_checkpointing

    from megarl.checkpoint.loading import load_model
    from megarl.config.schema import ParallelConfig
    from megarl.models.megatron_model import initialize_groups
    from megarl.planning.layout import plan_layout

    folder = open_model(source, "")
    layout = plan_layout(ParallelConfig(tp=2, ep=2), folder.architecture, 2, on_gpu=False)
    initialize_groups(layout, timedelta(minutes=1))
    (chunk,) = load_model(folder, layout, torch.float32, torch.device("cpu")).chunks
    expected = {name: parameter.detach().clone() for name, parameter in chunk.named_parameters()}
    for parameter in chunk.parameters():
        parameter.data.fill_(9)
    wanted = {name: shard for name, shard in chunk.sharded_state_dict().items() if name in expected}
    loaded = dist_checkpointing.load(wanted, str(converted))
    return [torch.equal(loaded[name], tensor) for name, tensor in expected.items()]


def test_megatrons_own_loader_reads_a_converted_folder(tiny, tmp_path):
    convert(str(tiny("qwen3_moe")), tmp_path / "megatron", "megatron")
    assert all(map(all, run_ranks(2, _megatrons_loader_agrees, tiny("qwen3_moe"), tmp_path / "megatron")))


EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


def edit_tensors(change):
    def damage(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 90_000), "model.safetensors is truncated"),
        (edit_tensors(lambda t: t.pop(EXPERT)), f"1 missing .{EXPERT}"),
        (edit_tensors(lambda t: t.update(surplus=torch.ones(1))), "1 unexpected .surplus"),
        (edit_tensors(lambda t: t.update({EXPERT: torch.ones(2, 2)})), f"wrong shape .{EXPERT} is .2, 2."),
        (edit_tensors(lambda t: t.update({"model.layers.1.mlp.experts.down_proj": torch.ones(4, 32, 24)})), "twice"),
        (lambda folder: edit_config(folder, tie_word_embeddings=True), "lm_head.weight differs"),
        (lambda folder: (folder / "model.safetensors").unlink(), "Save the weights as safetensors"),
    ],
)
def test_a_broken_hugging_face_folder(damage, message, tiny, tmp_path):
    damage(source := shutil.copytree(tiny("qwen3_moe"), tmp_path / "source"))
    with pytest.raises(UserError, match=message):
        convert(str(source), tmp_path / "out", "megatron")
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "__0_0.distcp", 90_000), "__0_0.distcp is truncated"),
        (lambda folder: (folder / "__0_0.distcp").unlink(), "__0_0.distcp is missing"),
        (lambda folder: (folder / "megarl.json").unlink(), "megarl.json is missing"),
        (lambda folder: (folder / "megarl.json").write_text('{"format_version": 9}'), "version 9.*Upgrade"),
        (lambda folder: edit_config(folder, tie_word_embeddings=True), "1 unexpected .output_layer.weight"),
        (lambda folder: edit_config(folder, model_type="qwen3", head_dim=8, architectures=None), "2 missing"),
    ],
)
def test_a_broken_megatron_folder(damage, message, tiny, tmp_path):
    convert(str(tiny("qwen2")), source := tmp_path / "source", "megatron")
    damage(source)
    with pytest.raises(UserError, match=message):
        convert(str(source), tmp_path / "out", "hf")
    assert list(tmp_path.iterdir()) == [source]


def test_a_destination_that_holds_something_is_left_alone(tiny, tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "not an empty folder" in megarl("convert", tiny(), tmp_path, "--to", "megatron", status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def _convert_on_a_full_disk(source, destination, to):
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    convert(str(source), destination, to)


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_a_full_disk_leaves_nothing(to, tiny, tmp_path):
    with pytest.raises(RunError, match="the disk or the quota is full"):
        run_ranks(1, _convert_on_a_full_disk, tiny(), tmp_path / "out", to)
    assert not list(tmp_path.iterdir())
