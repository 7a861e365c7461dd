"""The shipped recipes and scripts run."""

import pytest

from megarl import load_config
from tests.support.commands import ROOT, megarl, script
from tests.support.tiny import read_jsonl, write_jsonl


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_loads(path, monkeypatch):
    monkeypatch.setenv("JUDGE_URL", "http://127.0.0.1/v1/chat/completions")
    assert load_config(path).run.dir == f"runs/{path.stem}"


def test_the_tool_examples_prompts_can_be_built():
    assert "Call a tool" in megarl("data", "check", "--conf", "examples/tool_plugin.yaml")


def test_no_held_out_sum_is_trained_on_in_either_order():
    files = [read_jsonl(ROOT / f"examples/data/sums_{part}.jsonl") for part in ("train", "test")]
    train, test = ({frozenset(row["prompt"].split(" + ")) for row in rows} for rows in files)
    assert [len(rows) for rows in files] == [259, 63] and not train & test
    assert all(sum(map(int, row["prompt"].split("+"))) == int(row["answer"]) for rows in files for row in rows)


def test_the_quickstart_learns(tmp_path):
    """Its first three steps. tools/benchmarks/quickstart.py runs all of it, on several seeds."""
    megarl("train", "conf/quickstart.yaml", f"run.dir={tmp_path}", "checkpoint.final=false", "run.steps=3")
    first, *steps = read_jsonl(tmp_path / "metrics.jsonl")
    assert steps[-1]["eval/accuracy"] >= first["eval/accuracy"] + 0.15
    assert all(step["rollout/logprob_gap"] < 1e-3 for step in steps)


@pytest.mark.full
def test_gsm8k_with_the_real_server(sample_data, tmp_path):
    shorter = ["run.steps=2", "rollout.prompts=2", "rollout.max_new_tokens=32", "eval.max_problems=4"]
    arguments = ["conf/gsm8k_smollm2.yaml", f"run.dir={tmp_path}", "checkpoint.final=false", *shorter]
    megarl("train", *arguments, environment={"DATA_DIR": str(sample_data)})
    assert [step["rollout/logprob_gap"] < 1e-3 for step in read_jsonl(tmp_path / "metrics.jsonl")[1:]] == [True] * 2


@pytest.mark.full
def test_the_7b_script_shrunk_to_a_tiny_model(tiny, tmp_path):
    for part in ("train", "test"):
        write_jsonl(tmp_path / f"gsm8k_{part}.jsonl", [{"question": f"{n}?", "answer": f"#### {n}"} for n in range(2)])
    shrunk = [f"model.path={tiny('qwen2')}", "cluster.gpus_per_node=0", "rollout.servers=1", "rollout.engine=local"]
    shrunk += [
        "rollout.max_new_tokens=4",
        "rollout.prompts=2",
        "data.max_prompt_tokens=200",
        "reward.workers=1",
        f"run.dir={tmp_path}/run",
    ]
    shrunk += [f"reward.path={ROOT}/examples/reward_file.py"]
    script("grpo_qwen2_5_7b.sh", *shrunk, DATA_DIR=str(tmp_path), N_GPUS="2")
    assert [line.get("parallel/tp") for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [None, 2, 2, 2]


@pytest.mark.full
def test_sglang_serves_a_converted_checkpoint_with_the_trainers_logprobs(tiny, tmp_path):
    output = script("serve_checkpoint.sh", tiny("qwen3"), tmp_path, "optim.lr=0.02")
    assert float(output.split()[-1]) < 1e-4
    assert read_jsonl(tmp_path / "trained/metrics.jsonl")[0]["train/grad_norm"] > 0
