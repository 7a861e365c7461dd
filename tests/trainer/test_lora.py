"""LoRA's update equals PEFT's on plain transformers, on every family and layout, and its folders go both ways."""

import json
import shutil

import peft
import pytest
import torch

from megarl.checkpoint.convert import Conversion, convert_folder
from megarl.checkpoint.model_folder import open_architecture, open_model
from megarl.core.errors import UserError
from megarl.launch.preflight import prepare_job
from tests.support import oracle
from tests.support.commands import megarl
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import FAMILIES, read_jsonl

LORA = {"lora.rank": 4, "lora.alpha": 6}
PPO = {"algorithm.name": "ppo", "algorithm.kl_reward": 0.2, "critic.lr": 2e-3}
LAYOUTS = {
    "dp2": (2, {"train.max_tokens": 60}),
    "tp2": (2, {"parallel.tp": 2}),
    "tp2-sp": (2, {"parallel.tp": 2, "parallel.sequence_parallel": True, "train.recompute": "full"}),
    "pp2": (2, {"parallel.pp": 2, "train.max_tokens": 24, "train.recompute": "full"}),
    "cp2": (2, {"parallel.cp": 2}),
    "ep2": (2, {"parallel.ep": 2, "parallel.overlap": True}),
    "vpp2": (2, {"parallel.pp": 2, "parallel.vpp": 2, "train.max_tokens": 24}),
    "tp4": (4, {"parallel.tp": 4}),
    "tp2-pp2-ep2": (4, {"parallel.tp": 2, "parallel.pp": 2, "parallel.ep": 2}),
}
WITH_EXPERTS = ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_5_moe", "qwen3_moe")
QUICK = {
    ("qwen2", "dp2"), ("qwen3", "tp2"), ("llama", "pp2"), ("qwen3_5", "cp2"), ("qwen3_5_moe", "tp2-sp"),
    ("deepseek_v3", "ep2"),
}  # fmt: skip
CASES = [
    pytest.param(family, layout, marks=() if (family, layout) in QUICK else pytest.mark.full)
    for family in FAMILIES
    for layout in LAYOUTS
    if "ep2" not in layout or family in WITH_EXPERTS
]


def logprobs(model):
    row = STEPS[0][0]
    with torch.no_grad():
        return oracle.score(model, row["prompt_ids"], row["output_ids"])[0]


def convert(source, destination, to):
    convert_folder(Conversion(open_model(source, "SRC"), to, None, 1e9), destination, lambda _: None, lambda _: None)
    return destination


def write_peft_adapter(folder, base, seed=0, **settings):
    """Save an adapter that PEFT has made, with a B that is not 0. Return the model that it gives."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | settings
    model = peft.get_peft_model(oracle.load_hf(base), peft.LoraConfig(**settings))
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    replay(replay_config(folder, tiny("qwen2"), LORA | {"run.save_every": 1}))
    return folder / "run"


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_the_update_equals_pefts(family, layout, tiny, tmp_path):
    ranks, settings = LAYOUTS[layout]
    config = replay_config(tmp_path, tiny(family), LORA | settings | {"algorithm.kl_coef": 0.1})
    replay(config, ranks)
    lines, _ = assert_matches_oracle(config)
    assert lines[1]["train/kl"] > 0, "the reference must be the model without its adapters"
    loaded = peft.PeftModel.from_pretrained(oracle.load_hf(tiny(family)), tmp_path / "run/adapter")
    torch.testing.assert_close(logprobs(loaded), logprobs(oracle.load_hf(tmp_path / "run/hf")), rtol=0, atol=2e-5)
    for source in ("adapter", "checkpoints/step-000002"):
        merged = convert(tmp_path / "run" / source, tmp_path / f"from-{source[:5]}", "hf")
        torch.testing.assert_close(*map(oracle.read_tensors, (merged, tmp_path / "run/hf")), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3", "[q_proj, v_proj, up_proj]"),
        pytest.param("qwen3_moe", "[down_proj]", marks=pytest.mark.full),
        pytest.param("glm4_moe", "[gate_proj, up_proj]", marks=pytest.mark.full),
        pytest.param("qwen3_5", "[in_proj_z, in_proj_a, k_proj]", marks=pytest.mark.full),
    ],
)
def test_some_targets_and_a_critic_resume_on_another_layout(family, targets, tiny, tmp_path):
    settings = LORA | PPO | {"lora.targets": targets}
    replay(replay_config(tmp_path, tiny(family), settings | {"run.steps": 1, "parallel.tp": 2}), 2)
    replay(config := replay_config(tmp_path, tiny(family), settings | {"parallel.pp": 2}), 2)
    assert_matches_oracle(config)


def test_a_checkpoint_holds_only_adapters_and_converts_to_pefts_folder(trained, tiny, tmp_path):
    checkpoint = trained / "checkpoints/step-000002"
    keys = torch.distributed.checkpoint.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    assert [key for key in keys if ".lora_" not in key] == ["common_state/shard_0_1"]
    assert json.loads((checkpoint / "megarl.json").read_text())["format_version"] == 4
    megarl("convert", checkpoint, tmp_path / "out", "--to", "peft")
    torch.testing.assert_close(*map(oracle.read_tensors, (tmp_path / "out", trained / "adapter")), rtol=0, atol=0)
    alone = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logprobs(alone), logprobs(oracle.load_hf(trained / "hf")), rtol=0, atol=2e-5)
    assert open_architecture(str(tmp_path / "out"), "") == open_architecture(str(tiny("qwen2")), "")


@pytest.mark.parametrize("lora", [LORA, {}], ids=["continued", "merged"])
def test_a_run_starts_from_a_folder_that_peft_wrote(lora, tiny, tmp_path):
    theirs = write_peft_adapter(tmp_path / "theirs", tiny())
    rows = [
        row | {"logprobs": oracle.score(theirs, row["prompt_ids"], row["output_ids"])[0].tolist()} for row in STEPS[0]
    ]
    replay(replay_config(tmp_path, tmp_path / "theirs", lora | {"parallel.tp": 2}, [rows]), 2)
    (line,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert line["rollout/logprob_gap"] < 1e-5 and (tmp_path / "run/adapter").exists() == bool(lora)
    assert (logprobs(theirs) - logprobs(oracle.load_hf(tiny()))).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"use_rslora": True, "target_modules": r".*\.(k|down)_proj"}),
        ("qwen3_moe", {"target_modules": ["o_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}),
    ],
)
def test_pefts_other_spellings_merge_as_peft_does(family, settings, tiny, tmp_path):
    theirs = write_peft_adapter(tmp_path / "theirs", tiny(family), **settings)
    merged = oracle.load_hf(convert(tmp_path / "theirs", tmp_path / "merged", "hf"))
    torch.testing.assert_close(logprobs(merged), logprobs(theirs), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True, and megarl reads only plain LoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "lm_head"]}, "unexpected .*lm_head"),
        ({"target_modules": ["q_proj"], "layers_to_transform": [1]}, "every layer .* 6 missing"),
        ({"r": 2, "target_modules": ["q_proj"]}, r"lora.rank=2 lora.alpha=6.0 'lora.targets=\[self_attn.q_proj\]'"),
    ],
)
def test_an_adapter_that_cannot_be_continued_is_refused(settings, message, tiny, tmp_path):
    write_peft_adapter(tmp_path / "theirs", tiny("qwen2"), **settings)
    with pytest.raises(UserError, match=message):
        prepare_job(replay_config(tmp_path, tmp_path / "theirs", LORA))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"lora.targets": "[qproj]"}, "Did you mean q_proj"),
        ("qwen3_moe", {"lora.targets": "[up_proj]"}, "Name both"),
        ("qwen3_5", {"lora.targets": "[q_proj]", "parallel.pp": 2}, "no adapter to the pipeline stage"),
    ],
)
def test_targets_that_cannot_be_honoured_are_refused(family, settings, message, tiny, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare_job(replay_config(tmp_path, tiny(family), LORA | settings))


def test_adapters_never_go_onto_another_base_or_shape(trained, tiny, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    other = tiny("qwen2", dtype=torch.bfloat16)
    for model, settings, message in [
        (tiny("qwen2"), LORA | {"lora.alpha": 8}, "trained with lora.alpha=6"),
        (tiny("qwen2"), {}, "trained with lora.rank=4"),
        (other, LORA, "holds adapters for another model"),
    ]:
        with pytest.raises(UserError, match=message):
            replay(replay_config(tmp_path, model, settings))
    config = tmp_path / "run/checkpoints/step-000002/adapter_config.json"
    for base, message in [(other, "not the model that the adapters were trained on"), (tmp_path / "gone", "not exist")]:
        config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(base)}))
        with pytest.raises(UserError, match=f"base_model_name_or_path .*{message}"):
            open_model(config.parent, "model.path")
