"""Generation that runs ahead of training, and the correction for it."""

import gzip
import json
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from megarl import load_config
from tests.support import oracle
from tests.support.commands import Command, megarl, write_live_config
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl

full = pytest.mark.full


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"rollout.max_staleness": 1, "algorithm.name": "acpo"}, 2),
        ({"algorithm.correction": "sequence_mask"}, 1),
        pytest.param({"algorithm.correction": "sequence_truncate", "parallel.cp": 2}, 2, marks=full),
        pytest.param({"algorithm.correction": "token_mask", "algorithm.correction_cap": 1.5}, 1, marks=full),
    ],
)
def test_a_corrected_update_equals_the_oracles(settings, ranks, tiny, tmp_path):
    model, rng = oracle.load_hf(tiny()).requires_grad_(False), np.random.default_rng(0)

    def stale(row):
        exact = oracle.score(model, row["prompt_ids"], row["output_ids"])[0].numpy()
        return row | {"logprobs": (exact + rng.normal(0, 0.5, len(exact))).tolist()}

    steps = [[*map(stale, rows)] for rows in STEPS]
    config = replay_config(tmp_path, tiny(), settings, steps)
    replay(config, ranks)
    lines, _ = assert_matches_oracle(config, steps)
    assert all(0 < line["correction/clipped"] < 1 and 0 < line["correction/weight"] < 2 for line in lines)


def test_a_step_logs_its_speed_and_one_setting_writes_a_trace(tiny, tmp_path):
    replay(replay_config(tmp_path, tiny(), {"run.profile_step": 2, "algorithm.entropy_coef": 0.1}))
    line = read_jsonl(tmp_path / "run/metrics.jsonl")[0]
    tokens = sum(len(row["prompt_ids"]) + len(row["output_ids"]) - 1 for row in STEPS[0] if row["output_ids"])
    assert line["train/row_tokens"] == tokens and line["speed/shared"] == 1 - line["train/tokens"] / tokens > 0.2
    assert all(line[name] > 0 for name in ("speed/mfu", "speed/update_tokens", "memory/peak_gib", "time/packing"))
    (trace,) = (tmp_path / "run/profiles").iterdir()
    assert trace.name == "step-000002-rank-0.json.gz"
    assert "aten::mm" in {event.get("name") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}


@full
@pytest.mark.parametrize("engine", ["local", "sglang"])
def test_the_bound_holds_and_each_prompt_trains_once_across_a_kill(engine, tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny()), tmp_path / "run"
    arguments = ["train", conf, f"rollout.engine={engine}", "rollout.max_staleness=2", "rollout.max_new_tokens=40"]
    arguments += ["rollout.prompts=2", "run.steps=null", "run.epochs=3", "run.save_every=2", "checkpoint.keep=9"]
    with Command(*arguments) as command:
        command.wait_until((run / "rollouts/step-000005.jsonl").exists)
        command.wait_until((run / "checkpoints/step-000004").exists)
    ledger = json.loads((run / "checkpoints/step-000004/megarl.json").read_text())["run"]["state"]["ledger"]
    assert (ledger["issued"], ledger["pending"]) == (12, [8, 9, 10, 11])
    assert "resuming from" in megarl(*arguments)

    steps = [read_jsonl(path) for path in sorted(run.glob("rollouts/*"))]
    assert Counter(row["answer"] for rows in steps for row in rows) == {str(8 * n): 3 * 4 for n in range(10)}
    behind = [trained - row["weight_version"] for trained, rows in enumerate(steps) for row in rows]
    lines = read_jsonl(run / "metrics.jsonl")
    assert min(behind) == 0 and max(behind) == max(line["rollout/max_staleness"] for line in lines) == 2
    assert all("correction/weight" in line for line in lines) and lines[0]["rollout/logprob_gap"] < 1e-3


ONE_SLOW_PROBLEM_IN_THREE = """
from dataclasses import replace
from megarl import Environment

class LongTail(Environment):
    async def play(self, task, sampler, seed):
        length = 3 if int(task.problem.answer) % 3 else 200
        return await super().play(replace(task, sampling=replace(task.sampling, max_new_tokens=length)), sampler, seed)
"""


def test_partial_rollouts_continue_from_their_tokens_and_train_each_prompt_once_across_a_kill(tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny()), tmp_path / "run"
    (tmp_path / "env.py").write_text(ONE_SLOW_PROBLEM_IN_THREE)
    settings = ["rollout.engine=sglang", "rollout.push=shared_memory", "rollout.max_staleness=1", "rollout.prompts=2"]
    settings += [f"rollout.environment={tmp_path}/env.py:LongTail", "rollout.ignore_eos=true", "rollout.samples=2"]
    settings += ["run.steps=10", "run.save_every=2", "run.rollout_format=parquet", "checkpoint.hf_every=1"]
    with Command("train", conf, *settings) as command:
        command.wait_until((run / "rollouts/step-000006.parquet").exists)
    assert "resuming from" in megarl("train", conf, *settings)

    steps = [pq.read_table(path).to_pylist() for path in sorted(run.glob("rollouts/*"))]
    assert Counter(row["answer"] for rows in steps for row in rows) == {str(8 * n): 2 * 2 for n in range(10)}
    assert {trained - row["weight_version"] for trained, rows in enumerate(steps) for row in rows} == {0, 1}

    continued = [row for rows in steps for row in rows if row["weight_versions"]]
    assert continued and all(len(row["output_ids"]) == 200 for row in continued)
    for row in continued:  # Each token has the log-prob of the weights that it names.
        versions = np.array(row["weight_versions"])
        for version in set(versions):
            model = oracle.load_hf(run / f"snapshots/step-{version:06d}" if version else tiny()).requires_grad_(False)
            exact = oracle.score(model, row["prompt_ids"], row["output_ids"])[0].numpy()
            assert np.abs(exact - row["logprobs"])[versions == version].max() < 1e-3

    replay(load_config(conf, [*settings, f"rollout.replay={run}", f"run.dir={tmp_path}/again"]))
    torch.testing.assert_close(*(oracle.read_tensors(r / "hf") for r in (run, tmp_path / "again")), rtol=0, atol=0)


@full
def test_seeded_samples_are_the_same_whichever_server_takes_them(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    settings = ["rollout.engine=sglang", "rollout.prompts=1", "rollout.samples=6", "run.steps=2"]
    outputs = []
    for servers in (1, 2):
        run = tmp_path / f"run-{servers}"
        megarl("train", conf, *settings, f"rollout.servers={servers}", f"run.dir={run}")
        outputs.append([row["output_ids"] for path in sorted(run.glob("rollouts/*")) for row in read_jsonl(path)])
    assert outputs[0] == outputs[1] and len(outputs[0]) == 12
    assert all("Prefill batch" in (run / f"logs/sglang-{number}.log").read_text() for number in range(2))
