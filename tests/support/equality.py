"""Helpers that compare a replayed run with the oracle."""

from pathlib import Path

import pytest
import torch

from tests.support import oracle
from tests.support.ranks import make_config
from tests.support.tiny import ragged_rows, read_jsonl, write_rollouts

STEPS = [ragged_rows(0), ragged_rows(1)]

# A learning rate at which ratios reach the clip. Adam turns rounding in a gradient below `eps` into a whole step,
# so `eps` is far above rounding.
SETTINGS = {"optim.lr": 3e-3, "optim.eps": 1e-3, "optim.weight_decay": 0.1, "train.minibatch_rows": 8}


def replay_config(folder, model, settings=None, steps=STEPS):
    rollouts = write_rollouts(folder / "saved", steps)
    return make_config(folder, {"model.path": model, "rollout.replay": rollouts, **SETTINGS, **(settings or {})})


def assert_matches_oracle(config, steps=STEPS, rates=None):
    run, expected = Path(config.run.dir), oracle.train(config, steps, rates)
    lines = read_jsonl(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == list(range(1, len(steps) + 1))
    assert [line["train/loss"] for line in lines] == pytest.approx(expected.losses, rel=1e-5, abs=2e-6)
    assert [line["train/grad_norm"] for line in lines] == pytest.approx(expected.norms, rel=2e-5)
    critic_norms = [line["critic/grad_norm"] for line in lines if "critic/grad_norm" in line]
    assert critic_norms == pytest.approx(expected.critic_norms, rel=2e-5)
    exported = oracle.text_weights(run / "hf")
    if config.lora.rank:  # PEFT's merged model lists a tied output layer too.
        torch.testing.assert_close(oracle.read_tensors(run / "adapter"), expected.adapters, rtol=0, atol=2e-6)
        torch.testing.assert_close(exported, {name: expected.weights[name] for name in exported}, rtol=0, atol=2e-6)
        return lines, expected
    torch.testing.assert_close(exported, expected.weights, rtol=0, atol=2e-6)
    moments = oracle.saved_moments(run / "checkpoints" / f"step-{len(steps):06d}")
    torch.testing.assert_close(moments, expected.moments, rtol=1e-4, atol=2e-7)
    return lines, expected
