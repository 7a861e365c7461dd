"""Mistral against transformers.

The tests that cover every family also cover it: tests/trainer/test_equality.py its gradients and weights on one
rank, and tests/checkpoint/test_conversion.py its conversion there and back.
"""

import asyncio
import json

import numpy as np
import pytest

from megarl.core.errors import UserError
from megarl.core.records import Sampling
from megarl.engines.local.engine import LocalEngine
from megarl.models.families import read_architecture
from tests.engines.helpers import settings_for
from tests.models.test_families import BASE, assert_reads_as_transformers
from tests.support import oracle
from tests.support.commands import megarl, write_live_config
from tests.support.equality import assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl

full = pytest.mark.full
MISTRAL = BASE | {"model_type": "mistral"}


def test_the_published_config_is_read_as_transformers_reads_it(sample_data):
    assert_reads_as_transformers(
        json.loads((sample_data / "more-models/Mistral-7B-Instruct-v0.3/config.json").read_text())
    )


@pytest.mark.parametrize("change", [{"sliding_window": None}, {"max_position_embeddings": 4096}])
def test_absent_fields_take_transformers_defaults(change):
    assert_reads_as_transformers(MISTRAL | change)


@pytest.mark.parametrize(
    ("change", "window"), [({}, 4096), ({"sliding_window": 64, "max_position_embeddings": 65}, 64)]
)
def test_an_active_sliding_window_is_refused_with_the_fix(change, window):
    with pytest.raises(UserError, match=f"sliding window is not supported.*Set max_position_embeddings to {window} "):
        read_architecture(MISTRAL | change, "config.json")


@full
@pytest.mark.parametrize(
    ("ranks", "sizes", "change"),
    [(4, {"tp": 2, "pp": 2}, {}), (4, {"cp": 2}, {}), (1, {}, {"sliding_window": 512})],
    ids=["tp2-pp2", "dp2-cp2", "window-as-long-as-the-context"],
)
def test_it_trains_as_the_oracle_does(ranks, sizes, change, tiny, tmp_path):
    config = replay_config(tmp_path, tiny("mistral", **change), {f"parallel.{k}": v for k, v in sizes.items()})
    replay(config, ranks)
    assert_matches_oracle(config)


def test_the_local_engine_samples_as_transformers_does(tiny, tmp_path):
    async def sample():
        engine = LocalEngine(settings_for(tiny("mistral"), tmp_path))
        await engine.start()
        try:
            prompt = np.arange(10, 50, dtype=np.int32)
            return await asyncio.gather(*(engine.generate(prompt, Sampling(12), seed) for seed in range(3)))
        finally:
            await engine.stop()

    model = oracle.load_hf(tiny("mistral")).requires_grad_(False)
    for row in asyncio.run(sample()):
        expected, _ = oracle.score(model, row.prompt_ids.tolist(), row.output_ids.tolist())
        assert len(expected) == 12 and row.logprobs == pytest.approx(expected.numpy(), abs=1e-4)


@full
@pytest.mark.parametrize("engine", ["local", "sglang"])
def test_in_a_live_run_the_engine_samples_as_transformers_does_and_follows_the_trainer(engine, tiny, tmp_path):
    megarl("train", write_live_config(tmp_path, tiny("mistral")), f"rollout.engine={engine}", "run.steps=2")
    initial = oracle.load_hf(tiny("mistral")).requires_grad_(False)
    for row in read_jsonl(tmp_path / "run/rollouts/step-000001.jsonl"):
        expected, _ = oracle.score(initial, row["prompt_ids"], row["output_ids"])
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [line["train/grad_norm"] > 0 and line["rollout/logprob_gap"] < 1e-4 for line in lines] == [True, True]
