"""The paths that only a GPU can run."""

import pytest
import torch

from megarl.config.show import to_yaml
from tests.support import oracle
from tests.support.commands import megarl, write_live_config
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.tiny import read_jsonl

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def replay_on_gpu(config, folder):
    (folder / "conf.yaml").write_text(to_yaml(config))
    megarl("train", folder / "conf.yaml", "cluster.gpus_per_node=1", torchrun=1)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_float32_with_offloading_equals_the_oracle(family, tiny, tmp_path):
    offload = {"train.offload_optimizer": True, "train.offload_reference": True, "algorithm.kl_coef": 0.3}
    config = replay_config(tmp_path, tiny(family), offload | {"model.dtype": "float32"})
    replay_on_gpu(config, tmp_path)
    assert_matches_oracle(config)


def test_bfloat16_follows_float32(tiny, tmp_path):
    config = replay_config(tmp_path, tiny("qwen3", dtype=torch.bfloat16), {"train.minibatch_rows": "null"}, STEPS[:1])
    replay_on_gpu(config, tmp_path)
    norm = read_jsonl(tmp_path / "run/metrics.jsonl")[0]["train/grad_norm"]
    assert norm == pytest.approx(oracle.train(config, STEPS[:1]).norms[0], rel=0.05)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_weights_reach_sglang_over_nccl(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny("qwen3", head_dim=128))
    megarl("train", conf, "cluster.gpus_per_node=2", "cluster.colocate=false")
    assert all(line["rollout/logprob_gap"] < 0.05 for line in read_jsonl(tmp_path / "run/metrics.jsonl"))
