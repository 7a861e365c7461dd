"""`megarl plan` against transformers' parameter counts and what real ranks allocate."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarl.checkpoint.model_folder import open_architecture
from megarl.config.load import load_any_config
from megarl.launch.preflight import prepare_job
from megarl.planning.memory import state_bytes
from tests.planning.shapes import MOE
from tests.support.commands import ROOT, megarl
from tests.support.equality import replay_config
from tests.support.ranks import run_ranks

GPU_RECIPES = [
    path.stem for path in sorted(ROOT.glob("conf/*.yaml")) if not path.stem.endswith(("_cpu", "quickstart", "smollm2"))
]
WITHOUT_TORCH = ("-c", "import sys; sys.modules.update(torch=None); from megarl.cli.main import main; main()")


def published_gpus(recipe):
    """Return the GPUs on each node that a recipe is meant for."""
    return 1 if "lora" in recipe else 2 if recipe.startswith("deep") else 4 if "policy" in recipe else 8


def published_model(sample_data, config):
    """Return the architecture of a recipe's model, from its published config.json. A teacher gets its folder."""
    if config.teacher.path:  # The instruction-tuned one has the same sizes.
        config.teacher.path = str(sample_data / "models" / config.teacher.path.split("/")[1].partition("-Instruct")[0])
    if config.model.path.startswith("runs/sft_"):
        config.model.path = load_any_config(ROOT / f"conf/{config.model.path.split('/')[1]}.yaml", []).model.path
    (folder,) = sample_data.glob(f"*models/{config.model.path.split('/')[1]}")
    return open_architecture(str(folder), "")


def plan(recipe, *arguments):
    return json.loads(megarl("plan", f"conf/{recipe}.yaml", *arguments, "--json", program=WITHOUT_TORCH))


def test_parameters_are_counted_exactly(sample_data):
    folders = sorted(path.parent for path in sample_data.glob("*models/*/config.json"))
    assert len(folders) >= 15
    for folder in folders:
        fields = json.loads((folder / "config.json").read_text().replace("kimi_k2", "deepseek_v3"))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields).get_text_config())
        assert plan("grpo_qwen2_5_7b", f"model.path={folder}")["parameters"] == model.num_parameters()


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_the_planner_says_that_every_gpu_recipe_fits_its_h100s(recipe, sample_data, monkeypatch):
    """This shows only that the estimate is below the GPU's memory.

    The estimate's `trainer_bytes` is checked in tests/tools/test_rehearsal.py, where the real trainer must allocate
    no more: for one recipe in `make test`, and for all in `make test-full`. The servers' memory and the allowances
    on top are checked by no test.
    """
    from megarl.planning.plan import plan

    monkeypatch.setenv("JUDGE_URL", "http://judge/")
    config = load_any_config(ROOT / f"conf/{recipe}.yaml", [])
    result = plan(config, published_model(sample_data, config), "H100", published_gpus(recipe))
    assert result["fits"] and result["advised"], result.get("problem") or result["memory"]
    assert result["trainer_bytes"] < result["peak_bytes"] < result["gpu_bytes"]


def test_it_exits_0_and_says_so_when_nothing_fits(tiny, tmp_path):
    shape = json.loads((tiny("qwen2") / "config.json").read_text()) | {"hidden_size": 2**14, "intermediate_size": 2**18}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    result = plan("quickstart", f"model.path={tmp_path}", "--gpus=1")
    assert (result["fits"], result["layouts"], result["advised"]) == (False, [], None)
    shutil.copy(tiny() / "config.json", tmp_path)
    assert "activations estimate" in megarl("plan", "conf/quickstart.yaml", f"model.path={tmp_path}")


def test_uneven_routing_is_an_allowance_of_its_own(sample_data):
    result = plan("grpo_qwen3_30b_a3b", f"model.path={sample_data}/models/Qwen3-30B-A3B", "train.recompute=none")
    update = result["memory"]["update"]
    assert update.pop("uneven_routing_estimate") > 0 and update.pop("runtime_estimate") > 0
    assert sum(update.values()) == result["trainer_bytes"]


@pytest.mark.parametrize("settings", ["parallel.pp=8", "parallel.pp=4 parallel.vpp=2 algorithm.kl_coef=0.1"])
def test_skipping_equal_pipeline_stages_changes_no_figure(settings, configure, monkeypatch):
    from megarl.planning import plan

    config = configure(f"{settings} data.max_prompt_tokens=512")
    skipping = plan.plan(config, MOE, "H100", 8)
    monkeypatch.setattr(plan, "distinct_stages", lambda config, model, layout: range(layout.pp))
    assert skipping["fits"] and skipping == plan.plan(config, MOE, "H100", 8)


def allocated_and_planned(config):
    from datetime import timedelta

    from megatron.core import parallel_state

    from megarl.models.megatron_model import initialize_groups
    from megarl.trainer.trainer import Trainer

    job = prepare_job(config, ranks=2)
    initialize_groups(job.layout, timedelta(minutes=3))
    policy = Trainer(job, torch.device("cpu")).policy
    parts = {
        "weights": [parameter for chunk in policy.model.chunks for parameter in chunk.parameters()],
        "gradients": policy.optimizer.gradients,
        "optimizer": policy.optimizer.resident,
    }
    planned = state_bytes(
        job.model.architecture, job.layout, job.dtype, parallel_state.get_pipeline_model_parallel_rank()
    )
    return {name: sum(tensor.nbytes for tensor in tensors) for name, tensors in parts.items()}, planned


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "split"), [("qwen2", "tp"), ("llama", "pp"), ("qwen3_moe", "ep")])
def test_planned_bytes_equal_those_that_ranks_allocate(family, split, dtype, tiny, tmp_path):
    config = replay_config(tmp_path, tiny(family), {f"parallel.{split}": 2, "model.dtype": dtype})
    results = run_ranks(2, allocated_and_planned, config)
    if split == "ep":  # Replicas divide a padded buffer, so only the sum of their optimizers is exact.
        assert len({sum(result[side].pop("optimizer") for result in results) for side in (0, 1)}) == 1
    assert all(allocated == planned for allocated, planned in results)
