"""Whole runs under both launchers, with real Ray and the real SGLang server."""

import ipaddress
import os
import signal

import numpy as np
import psutil
import pytest
import torch

from tests.support import oracle
from tests.support.commands import NOISY_REWARD, Command, megarl, write_live_config
from tests.support.tiny import read_jsonl, write_jsonl

full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "torchrun", "overrides"),
    [
        ("llama", 2, "parallel.pp=2 rollout.servers=2 rollout.bucket_mb=0.02"),
        pytest.param("qwen2", 0, "parallel.tp=2 rollout.temperature=0.7 rollout.bucket_mb=0.02", marks=full),
        pytest.param("qwen3_moe", 0, "parallel.ep=2 train.minibatch_rows=5", marks=full),
        pytest.param("qwen3", 0, "rollout.top_p=0.8 rollout.temperature=0.6 rollout.deterministic=false", marks=full),
        pytest.param("qwen3_moe", 0, "rollout.engine=local rollout.servers=2 parallel.tp=2 parallel.ep=2", marks=full),
        pytest.param("qwen3", 4, "parallel.tp=2 parallel.pp=2 parallel.vpp=2", marks=full),
    ],
)
def test_sampler_and_trainer_agree_across_pushes(family, torchrun, overrides, tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny(family))
    output = megarl("train", conf, "rollout.engine=sglang", *overrides.split(), torchrun=torchrun)
    assert "step 3/3  reward" in output and "Warning" not in output
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert all(line["rollout/logprob_gap"] < 1e-3 for line in lines)

    settings = dict(override.split("=") for override in overrides.split())
    initial, temperature = (
        oracle.load_hf(tiny(family)).requires_grad_(False),
        float(settings.get("rollout.temperature", 1)),
    )
    moved = []
    for step in (1, 2, 3):
        rows = read_jsonl(tmp_path / f"run/rollouts/step-{step:06d}.jsonl")
        assert [row["group"] for row in rows] == [0] * 4 + [1] * 4 + [2] * 4
        assert len({(row["group"], *row["output_ids"]) for row in rows}) == 12
        gaps = [
            oracle.score(initial, r["prompt_ids"], r["output_ids"], temperature)[0].numpy() - r["logprobs"]
            for r in rows
        ]
        moved.append(np.abs(np.concatenate(gaps)).mean())
    assert moved[0] < 1e-4 and min(moved[1:]) > 0.05, "the pushes must have changed the model"


FLAKY_REWARD = NOISY_REWARD.replace(
    "    return",
    """    if ground_truth == "8" and zlib.crc32(solution_str.encode()) % 2:
        raise KeyError("no such luck")
    while ground_truth == "16":
        pass
    return""",
)


def test_a_run_with_evaluation_and_failing_rewards_replays_to_the_same_weights(tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny(), FLAKY_REWARD), tmp_path / "run"
    held_out = write_jsonl(tmp_path / "eval.jsonl", [{"prompt": p, "answer": 1} for p in ("a", "bb", "c" * 30)])
    settings = [f"data.eval={held_out}", "eval.every=2", "eval.samples=4", "data.max_prompt_tokens=21"]
    output = megarl(
        "train", conf, *settings, "run.steps=null", "run.epochs=1", "reward.timeout_seconds=1", "reward.workers=2"
    )
    assert "2 training prompts are longer than 21 tokens and were dropped" in output
    assert "1 held-out prompts are longer" in output
    assert "4 reward time-outs" in output and "KeyError: 'no such luck'" in output and " left" in output

    lines = read_jsonl(run / "metrics.jsonl")
    assert [(line["step"], "eval/accuracy" in line) for line in lines] == [(0, True), (1, False), (2, True), (3, True)]
    errors, rows = sum(line["reward/errors"] for line in lines[1:]), [line["rollout/rows"] for line in lines[1:]]
    assert errors > 0 and sum(rows) == 8 * 4 - errors and lines[1]["data/overlong"] == 2
    assert [len(read_jsonl(path)) for path in sorted(run.glob("rollouts/*"))] == rows

    blocked = "import sys; sys.modules.update(ray=None, sglang=None); from megarl.cli.main import main; main()"
    (tmp_path / "without_ray.py").write_text(blocked)
    again = [f"rollout.replay={run}/rollouts", f"run.dir={tmp_path}/again"]
    megarl("train", conf, *again, torchrun=1, program=[tmp_path / "without_ray.py"])
    torch.testing.assert_close(*(oracle.read_tensors(r / "hf") for r in (run, tmp_path / "again")), rtol=0, atol=0)


def test_a_running_job_listens_on_loopback_locks_its_folder_and_ctrl_c_ends_all_of_it(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    with Command("train", conf, "rollout.engine=sglang", "run.steps=9999") as command:
        command.wait_until((tmp_path / "run/rollouts/step-000002.jsonl").exists)
        processes = command.processes()
        assert any("sglang" in " ".join(process.cmdline()) for process in processes)
        listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        addresses = [ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in listening]
        assert addresses and all(address.is_loopback for address in addresses), listening
        assert f"is in use by process {command.process.pid}" in megarl("train", conf, status=2)
        os.killpg(command.process.pid, signal.SIGINT)
        output = command.finish(status=1)
    assert "Interrupted" in output and "Traceback" not in output


@full
def test_ctrl_c_under_torchrun_leaves_nothing(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    with Command("train", conf, "rollout.engine=sglang", "run.steps=9999", torchrun=2) as command:
        command.wait_until((tmp_path / "run/rollouts/step-000002.jsonl").exists)
        os.killpg(command.process.pid, signal.SIGINT)
        assert "Interrupted" in command.finish()


@full
def test_a_reward_that_always_fails_stops_the_run(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny(), "def reward_func(**_):\n    return 1 / 0")
    output = megarl("train", conf, "run.steps=50", status=1)
    assert "Most episodes failed in 3 step(s) in a row" in output and "ZeroDivisionError" in output


@full
def test_rise_with_a_critic_resumes_bit_identically_after_a_kill(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny(), NOISY_REWARD.replace("% 5 / 4", "% 2"))
    held_out = [write_jsonl(tmp_path / f"{name}.jsonl", [{"prompt": name, "answer": 1}]) for name in "ab"]
    arguments = ["train", conf, "algorithm.name=rise", "rise.critiques=2", "rise.template={question}|{solution}"]
    arguments += [
        "critic.lr=0.003",
        "critic.minibatch_rows=7",
        "algorithm.kl_reward=0.01",
        "rollout.shuffle_groups=true",
    ]
    arguments += ["run.steps=12", "run.save_every=2", f"data.eval=[{held_out[0]},{held_out[1]}]"]
    whole, run = tmp_path / "whole", tmp_path / "run"
    megarl(*arguments, f"run.dir={whole}")
    with Command(*arguments) as command:
        command.wait_until((run / "rollouts/step-000004.jsonl").exists)
        command.wait_until(lambda: any(run.glob("checkpoints/step-*")))
    assert "resuming from" in megarl(*arguments)
    for name in ("hf/model.safetensors", "rollouts/step-000012.jsonl"):
        assert (run / name).read_bytes() == (whole / name).read_bytes()
    ours, theirs = (read_jsonl(folder / "metrics.jsonl")[-1] for folder in (run, whole))
    assert ours["critic/loss"] == theirs["critic/loss"] and ours["rollout/rows"] == 20
    assert {"critique/accuracy", "eval/critique/accuracy", "eval/source/a/accuracy", "env/shortened"} < ours.keys()
    kinds = [[row["kind"] for row in read_jsonl(path)] for path in run.glob("rollouts/*")]
    assert {step.count("critique") for step in kinds} == {8} and any(step != sorted(step) for step in kinds)


@full
def test_dynamic_sampling_and_a_plugin_environment(tiny, tmp_path):
    constant_for_some = NOISY_REWARD.replace("    return", "    return 0 if int(ground_truth) % 16 else")
    conf = write_live_config(tmp_path, tiny(), constant_for_some)
    megarl("train", conf, "rollout.dynamic_rounds=20", "rollout.environment=examples/environment_plugin.py:SecondTry")
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert sum(line["rollout/replaced"] for line in lines) > 0
    assert all(line["rollout/logprob_gap"] < 1e-3 for line in lines)
    for path in tmp_path.glob("run/rollouts/*"):
        rows = read_jsonl(path)
        assert all(int(row["answer"]) % 16 == 0 for row in rows)
        assert len({row["episode"] for row in rows}) == 3 * 4 < len(rows)
