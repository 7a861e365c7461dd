"""Whole runs on GPUs, with Ray and SGLang."""

import pytest
import torch

from tests.support.commands import megarl, write_live_config
from tests.support.tiny import read_jsonl

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize(
    ("gpus", "overrides", "gap"),
    [(1, "", 0.05), (1, "fp8.rollout=true", 0.3), (2, "rollout.tp=2", 0.05), (2, "cluster.colocate=false", 0.05)],
)
def test_the_servers_follow_the_trainer(gpus, overrides, gap, tiny, tmp_path):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    conf = write_live_config(
        tmp_path, tiny("qwen3", head_dim=128, hidden_size=128, intermediate_size=256, vocab_size=320)
    )
    megarl("train", conf, f"cluster.gpus_per_node={gpus}", "run.steps=12", "run.save_every=2", *overrides.split())
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert all(line["rollout/logprob_gap"] < gap for line in lines)
    assert lines[-1]["memory/peak_gib"] < 1.2 * lines[2]["memory/peak_gib"], "buckets are released"
