"""A user's mistake exits 2 with a short message, before torch or Ray is even imported."""

import shutil

import pytest

from tests.support.commands import megarl, write_live_config
from tests.support.tiny import edit_config, write_jsonl

WITHOUT_HEAVY_IMPORTS = (
    "-c",
    "import sys; sys.modules.update(torch=None, ray=None, transformers=None); from megarl.cli.main import main; main()",
)
ROW = {"group": 0, "prompt_ids": [1], "output_ids": [2], "reward": 1}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("rollout.promts=2", ["rollout.promts", "rollout.prompts"]),
        ("algorithm.aggregation=token_mean", ["algorithm.aggregation", "Did you mean token-mean"]),
        ("parallel.tp=3", ["parallel.tp=3", "the nearest is 2"]),
        ("parallel.pp=5", ["parallel.pp can be at most 4"]),
        ("parallel.ep=2", ["parallel.ep", "experts"]),
        ("parallel.pp=2 parallel.stage_layers=[1,1]", ["parallel.stage_layers", "[2, 2]"]),
        ("cluster.gpus_per_node=99", ["cluster.gpus_per_node=99", "parallel.dp"]),
        ("cluster.nodes=2", ["cluster.nodes"]),
        ("data.train={}/trian.jsonl", ["data.train", "trian.jsonl", "train.jsonl?"]),
        ("data.eval={}/broken.jsonl", ["broken.jsonl, line 2", "not valid JSON"]),
        ("data.prompt_key=promt", ["data.prompt_key", "Did you mean prompt"]),
        ("data.max_prompt_tokens=512", ["data.max_prompt_tokens", "511"]),
        ("model.path={}/nowhere", ["model.path", "nowhere does not exist"]),
        ("model.path={}/gemma", ["'gemma' is not supported", "llama"]),
        ("reward.path={}/rewrad.py", ["reward.path", "reward.py?"]),
        ("reward.function=reward_fn", ["no function or class reward_fn", "Did you mean reward_func"]),
        ("algorithm.objective=acop", ["algorithm.objective", "Did you mean acpo"]),
        ("algorithm.advantage={}/rewrad.py:f", ["algorithm.advantage", "reward.py?"]),
        ("algorithm.name=rise rise.critiques=13", ["rise.critiques", "12 solutions"]),
        ("rollout.server_args.page_size=2", ["rollout.server_args", "rollout.engine=sglang"]),
        ("rollout.engine=sglang rollout.server_args.tp_size=2", ["rollout.server_args.tp_size"]),
        pytest.param(
            "rollout.engine=sglang rollout.server_args.mem_fraction=0.5",
            ["Did you mean mem_fraction_static"],
            marks=pytest.mark.full,  # A subprocess imports SGLang.
        ),
        ("checkpoint.best_metric=reward/maen", ["checkpoint.best_metric", "reward/mean"]),
        ("rollout.replay={}/saved", ["step-000002.jsonl", "run.steps=1"]),
        ("rollout.replay={}/saved run.steps=1", ["step-000001.jsonl, line 2", "output_ids", "261"]),
        ("run.dir={}/conf.yaml", ["run.dir", "conf.yaml"]),
    ],
)
def test_mistake(overrides, words, tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    edit_config(shutil.copytree(tiny(), tmp_path / "gemma"), model_type="gemma")
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    write_jsonl(tmp_path / "saved/step-000001.jsonl", [ROW, ROW | {"output_ids": [261]}])
    output = megarl("train", conf, *overrides.format(tmp_path).split(), status=2, program=WITHOUT_HEAVY_IMPORTS)
    assert output.startswith("error: ") and output.count("\n") == 1
    assert [word for word in words if word not in output] == [], output
    assert not (tmp_path / "run").exists()


def test_missing_config_file():
    assert "conf/quickstart.yaml?" in megarl("train", "conf/quickstrat.yaml", status=2)


@pytest.mark.parametrize(("override", "words"), [("parallel.tp=4", "the 2 trainer rank(s)"), ("lr=1", "optim.lr?")])
def test_torchrun_says_a_mistake_once(override, words, tiny, tmp_path):
    output = megarl("train", write_live_config(tmp_path, tiny()), override, torchrun=2, status=1)
    assert output.count(words) == 1
    assert "exitcode  : 2" in output
