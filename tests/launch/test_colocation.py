"""A real run whose trainer and servers take turns on the same devices."""

from pathlib import Path

import pytest
import torch

from megarl import load_config
from tests.support import oracle
from tests.support.commands import Command, write_live_config
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl

full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen2", "parallel.pp=2 rollout.tp=2 algorithm.advantage=gae algorithm.kl_reward=0.1"),
        pytest.param("qwen3_moe", "parallel.ep=2 train.offload_optimizer=true", marks=full),
        pytest.param("qwen3_moe", "parallel.pp=2 rollout.tp=2 rollout.ep=2 rollout.attention_dp=2", marks=full),
    ],
)
def test_taking_turns_in_shared_memory_changes_nothing_and_keeps_no_bucket(family, overrides, tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny(family)), tmp_path / "run"
    settings = [*overrides.split(), "rollout.engine=sglang", "rollout.push=shared_memory", "rollout.bucket_mb=0.05"]
    with Command(
        "train", conf, *settings, "run.steps=6", "run.save_every=2", f"data.eval={tmp_path}/train.jsonl"
    ) as command:
        held = []
        for step in (2, 6):
            command.wait_until((run / f"rollouts/step-00000{step}.jsonl").exists)
            pids = {str(process.pid) for process in command.processes()}
            held.append(sum(path.name.split("_")[1] in pids for path in Path("/dev/shm").glob("torch_*")))
        assert "on the same devices" in command.finish(0)
    assert max(held) <= 4, "a push has more than five buckets, and each rank holds one at a time"
    assert all(line["rollout/logprob_gap"] < 1e-3 for line in read_jsonl(run / "metrics.jsonl")[1:])

    again = [f"rollout.replay={run}/rollouts", f"run.dir={tmp_path}/again", "run.steps=6"]
    replay(load_config(conf, [*settings, *again]), ranks=2)
    torch.testing.assert_close(*(oracle.read_tensors(r / "hf") for r in (run, tmp_path / "again")), rtol=0, atol=0)
