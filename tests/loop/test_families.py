"""The families with linear or latent attention, or with DeepSeek's experts, in whole runs with each real engine."""

import pytest
import torch

from tests.support import oracle
from tests.support.commands import Command, megarl, write_live_config
from tests.support.tiny import read_jsonl
from tests.trainer.test_families import FAMILIES

full = pytest.mark.full

THREE_TURNS = '''
import zlib

import numpy as np

from megarl import Environment, Episode, Score


class ThreeTurns(Environment):
    """Each turn's prompt is the dialogue so far, and a few more tokens."""

    async def play(self, task, sampler, seed):
        rows, history = [], task.prompt_ids
        for turn in range(3):
            rows.append(await sampler.generate(history, task.sampling, seed))
            history = np.concatenate([history, rows[-1].output_ids, np.arange(30 * turn + 1, dtype=history.dtype)])
        return Episode(rows, Score(zlib.crc32(history.tobytes()) % 5 / 4))

    def max_length(self, longest_prompt):
        return longest_prompt + 128
'''


def dialogue_config(folder, model):
    (folder / "turns.py").write_text(THREE_TURNS)
    return write_live_config(folder, model), f"rollout.environment={folder}/turns.py:ThreeTurns"


def assert_sampler_and_trainer_agree(run, model, steps=3):
    """Also check that step 1 was sampled from the model in the folder, and the last step from another."""
    lines = read_jsonl(run / "metrics.jsonl")
    assert len(lines) == steps and all(line["rollout/logprob_gap"] < 1e-4 for line in lines), lines
    initial, gaps = oracle.load_hf(model).requires_grad_(False), []
    for step in (1, steps):
        rows = read_jsonl(run / f"rollouts/step-{step:06d}.jsonl")
        scores = [
            oracle.score(initial, r["prompt_ids"], r["output_ids"])[0] - torch.tensor(r["logprobs"]) for r in rows
        ]
        gaps.append(torch.cat(scores).abs().mean())
    assert gaps[0] < 1e-4 and gaps[1] > 0.05
    return lines


IN_EVERY_RUN = {("qwen3_5_moe", "sglang"), ("deepseek_v3", "local")}


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        pytest.param(family, engine, marks=[] if (family, engine) in IN_EVERY_RUN else full)
        for family in (*FAMILIES, "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")
        for engine in ("sglang", "local")
    ],
)
def test_dialogues_train_live_and_replay_their_routes(family, engine, tiny, tmp_path):
    settings = [f"rollout.engine={engine}", "train.routing_replay=auto", "rollout.bucket_mb=0.005"]
    megarl("train", *dialogue_config(tmp_path, tiny(family)), *settings)
    lines = assert_sampler_and_trainer_agree(tmp_path / "run", tiny(family))
    assert all(line["train/tokens"] < line["train/row_tokens"] / 1.5 for line in lines)
    if oracle.routers(oracle.load_hf(tiny(family))):  # In float32, only a near tie can go another way.
        assert all(line["train/route_mismatch"] < 0.002 for line in lines)


@full
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5", "rollout.push=shared_memory rollout.tp=2 parallel.tp=2"),
        ("qwen3_5_moe", "rollout.push=shared_memory rollout.tp=2 rollout.ep=2 parallel.pp=2"),
        ("glm4_moe", "rollout.push=shared_memory rollout.tp=2 rollout.ep=2 parallel.pp=2"),
        ("glm4_moe_lite", "rollout.push=shared_memory parallel.ep=2"),
        ("deepseek_v3", "rollout.tp=2 parallel.pp=2"),
    ],
)
def test_split_and_shared_servers_get_every_weight(family, settings, tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny(family))
    megarl("train", conf, "rollout.engine=sglang", "train.routing_replay=auto", *settings.split())
    assert_sampler_and_trainer_agree(tmp_path / "run", tiny(family))


@full
@pytest.mark.parametrize("engine", ["sglang", "local"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm4_moe_lite"])
def test_a_bfloat16_run_passes_the_check_of_its_push(family, engine, tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny(family))
    megarl("train", conf, f"rollout.engine={engine}", "model.dtype=bfloat16", "train.routing_replay=true")
    assert [line["rollout/logprob_gap"] < 0.02 for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [True] * 3


@full
@pytest.mark.parametrize("rollout_format", ["parquet", "jsonl"])
def test_saved_routes_replay_to_the_same_weights(rollout_format, tiny, tmp_path):
    arguments = ["train", *dialogue_config(tmp_path, tiny("glm4_moe_lite")), "train.routing_replay=true"]
    megarl(*arguments, f"run.rollout_format={rollout_format}")
    megarl(*arguments, f"rollout.replay={tmp_path}/run", f"run.dir={tmp_path}/again", torchrun=1)
    torch.testing.assert_close(
        *(oracle.read_tensors(tmp_path / run / "hf") for run in ("run", "again")), rtol=0, atol=0
    )
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["rollout/logprob_gap"] < 1e-4


@full
@pytest.mark.parametrize(("family", "engine"), [("qwen3_5", "sglang"), ("qwen3_5_moe", "local"), ("glm4_moe", "local")])
def test_a_killed_run_resumes_bit_identically(family, engine, tiny, tmp_path):
    arguments = ["train", *dialogue_config(tmp_path, tiny(family)), "train.routing_replay=auto", "run.steps=8"]
    arguments += ["run.save_every=2", f"rollout.engine={engine}"]
    whole, run = tmp_path / "whole", tmp_path / "run"
    megarl(*arguments, f"run.dir={whole}")
    with Command(*arguments) as command:
        command.wait_until(lambda: any(run.glob("checkpoints/step-*")))
    assert not (run / "hf").exists() and "resuming from" in megarl(*arguments)
    torch.testing.assert_close(oracle.read_tensors(run / "hf"), oracle.read_tensors(whole / "hf"), rtol=0, atol=0)
