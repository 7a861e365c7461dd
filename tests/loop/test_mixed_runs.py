"""A whole run on several tasks, with reward terms and a curriculum."""

import json
import shutil

import numpy as np
import pytest

from tests.support.commands import megarl, write_live_config
from tests.support.tiny import read_jsonl, write_jsonl

BY_ANSWER = "def reward_func(data_source, solution_str, ground_truth, extra_info):\n    return int(ground_truth) % 2\n"


@pytest.fixture
def arguments(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": f"Other {n}", "answer": n} for n in range(2)])
    (tmp_path / "odd.py").write_text(BY_ANSWER)
    terms = {"odd": {"path": str(tmp_path / "odd.py")}, "noise": {"path": str(tmp_path / "reward.py"), "weight": 0.5}}
    task = {
        "weight": 1.5,
        "data": {"train": str(other), "eval": str(other)},
        "reward": {"terms": terms},
        "rollout": {"max_new_tokens": 3, "samples": 2},
        "curriculum": {"skip": ["solved"], "retry": 0.001},
    }
    return [conf, f"tasks={json.dumps({'sums': {}, 'other': task})}", "run.save_every=1", "eval.before=false"]


def test_each_task_has_its_metrics_and_a_resumed_run_is_the_same(arguments, tmp_path):
    run = tmp_path / "run"
    assert "tasks.other: 2 training and 2 held-out problems" in megarl("train", *arguments, "checkpoint.keep=3")
    lines = read_jsonl(run / "metrics.jsonl")
    assert [(line["task/other/prompts"], line["task/sums/prompts"]) for line in lines] == [(2, 1), (2, 1), (1, 2)]
    assert [line["task/other/accuracy"] for line in lines] == [0.5, 0, 0]  # The solved problem is skipped.
    for line in lines:
        assert line["task/other/reward"] == pytest.approx(line["reward/term/odd"] + line["reward/term/noise"] / 2)
        assert line["task/other/length"] <= 3 < line["task/sums/length"] and line["task/other/curriculum/solved"] == 0.5
    assert lines[-1]["task/other/eval/accuracy"] == 0.5 and "task/sums/eval/accuracy" not in lines[-1]
    history = np.load(run / "checkpoints/step-000003/pass_rates/task-other.npy")
    assert history.tolist() == [(8, 0, -4), (2, 2, 1)]

    whole = {path: path.read_bytes() for path in [*run.glob("rollouts/*.jsonl"), *run.glob("hf/*.safetensors")]}
    for name in ("checkpoints/step-000002", "checkpoints/step-000003", "hf", "rollouts"):
        shutil.rmtree(run / name)
    assert "resuming from" in megarl("train", *arguments, "checkpoint.keep=3")
    again = {path: content for path, content in whole.items() if "step-000001" not in path.name}
    assert len(again) == 3 and all(path.read_bytes() == content for path, content in again.items())


@pytest.mark.full
def test_eval_plan_and_data_check_know_the_tasks(arguments, tmp_path):
    (tmp_path / "whole.yaml").write_text(megarl("train", *arguments, "--dry-run"))
    megarl("eval", tmp_path / "whole.yaml")
    (results,) = (json.loads(path.read_text()) for path in tmp_path.glob("run/eval/*/results.json"))
    assert [*results["benchmarks"]] == ["other"] and results["metrics"]["task/other/eval/accuracy"] == 0.5
    assert "14 rows" in megarl("data", "check", "--conf", tmp_path / "whole.yaml")
    assert json.loads(megarl("plan", tmp_path / "whole.yaml", "--json"))["parameters"] > 0
