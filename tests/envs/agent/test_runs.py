"""The research recipe as a whole, shrunk: real servers and ranks, and stand-ins for the paid services."""

import json
from operator import attrgetter

import pytest
from transformers import AutoTokenizer

from megarl import load_config
from tests.support.agents import write_calling_model
from tests.support.commands import ROOT, megarl
from tests.support.equality import assert_matches_oracle
from tests.support.services import KEYS, huge_page, status
from tests.support.tiny import read_jsonl, write_jsonl

RECIPE = ROOT / "conf/deep_research_search_judge.yaml"


@pytest.fixture
def shrunk(services, tmp_path):
    questions = [{"prompt": f"Question {n}?", "metadata": {"answer": str(n)}} for n in range(8)]
    settings = services.settings() | {
        "model.path": write_calling_model(tmp_path / "model"),
        "data.train": write_jsonl(tmp_path / "train.jsonl", questions),
        "data.system": "Look it up.",
        "rollout.samples": 4,
        "rollout.max_new_tokens": 12,
        "agent.max_turns": 4,
        "agent.max_context_tokens": 430,
        "agent.max_observation_chars": 100,
        "optim.lr": 3e-3,
        "optim.eps": 1e-3,
        "cluster.gpus_per_node": 0,
        "run.steps": 2,
        "run.save_rollouts": True,
        "run.dir": tmp_path / "run",
    }
    return [f"{key}={value}" for key, value in settings.items()]


def test_the_recipe_holds_its_published_values_and_variables(monkeypatch):
    variables = {"JUDGE_URL": "http://j/v1", "JUDGE_MODEL": "m", "SEARCH_PROVIDER": "serpapi", "DATA_PATH": "d.jsonl"}
    for name, value in (variables | {"SUMMARY_URL": "http://s/v1", "QWEN3_INSTRUCT_PATH": "q"}).items():
        monkeypatch.setenv(name, value)
    expected = {
        "model.path": "q", "data.train": "d.jsonl", "reward.judge_url": "http://j/v1", "reward.judge_model": "m",
        "tools.provider": "serpapi", "tools.summary_url": "http://s/v1", "tools.top_k": 10, "rollout.prompts": 4,
        "rollout.samples": 2, "run.steps": 200, "agent.max_turns": 8, "rollout.max_new_tokens": 2048, "run.seed": 42,
        "algorithm.std": "population", "algorithm.std_epsilon": 1e-8, "algorithm.old_logprobs": "sampler",
        "algorithm.aggregation": "seq-mean-token-mean", "algorithm.clip_high": 0.2, "train.minibatch_rows": None,
        "optim.lr": 1e-6, "agent.max_observation_chars": 12000, "agent.max_context_tokens": 40960,
        "data.qwen3_thinking": False, "reward.truncated": "keep",
    }  # fmt: skip
    assert {key: attrgetter(key)(load_config(RECIPE)) for key in expected} == expected


def test_the_recipe_trains_through_faults_as_transformers_would_and_keeps_no_key(shrunk, services, tmp_path):
    faults = [status(429), status(500), status(200, "{"), None, None]
    services.flaky["serper"] = lambda number: faults[number % 5] if number > 1 else None
    services.flaky["reader"] = lambda number: huge_page if number == 2 else None
    services.flaky["judge"] = lambda number: status(503, KEYS["JUDGE_API_KEY"]) if number in (4, 5) else None
    # Timing decides which search meets which fault. None may run out of attempts, or the judge is not the main cause.
    shrunk += ["rollout.engine=sglang", "tools.attempts=16", "reward.judge_attempts=1"]
    shrunk += [
        "tracking.loggers=[tensorboard,wandb]",
        f"tools.summary_url={services.url}/summary?api_key=planted-in-url",
    ]
    services.flaky["summary"] = lambda number: status(400) if number % 2 == 0 else None
    output = megarl("train", RECIPE, *shrunk, environment={"WANDB_MODE": "offline"})

    steps = [read_jsonl(tmp_path / f"run/rollouts/step-00000{n}.jsonl") for n in (1, 2)]
    lines, _ = assert_matches_oracle(load_config(RECIPE, shrunk), steps)
    assert all(line["rollout/logprob_gap"] < 1e-3 and line["train/grad_norm"] > 0 for line in lines)
    assert lines[0]["agent/max_turns"] == 4 and lines[0]["agent/valid_call_rate"] > 0.5
    assert lines[0]["reward/errors"] >= 2 and "The judge answered 503" in output
    for line, rows in zip(lines, steps, strict=True):
        transcripts = [row["transcript"] for row in rows if "transcript" in row]
        assert len(transcripts) == len({row["episode"] for row in rows}) == 16 - line["reward/errors"]
        assert sum(message["role"] == "assistant" for messages in transcripts for message in messages) == len(rows)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    contexts = "".join(tokenizer.decode(row["prompt_ids"]) for rows in steps for row in rows)
    assert "Bearer <hidden>" in contexts and "planted" not in contexts + output
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"planted" in path.read_bytes()]


@pytest.mark.full
def test_a_judge_that_stays_dead_stops_the_run_and_says_why(shrunk, services, tmp_path):
    services.flaky["judge"] = lambda number: status(500) if number > 1 and number % 16 else None
    output = megarl("train", RECIPE, *shrunk, "run.steps=9", status=1)
    assert "Most episodes failed in 3 step(s) in a row: The judge answered 500" in output
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 3


def test_a_missing_or_rejected_key_stops_the_run_before_a_model_loads(shrunk, tmp_path):
    assert "SERPER_KEY_ID" in megarl("train", RECIPE, *shrunk, environment={"SERPER_KEY_ID": ""}, status=2)
    assert not (tmp_path / "run").exists()
    output = megarl(
        "train", RECIPE, *shrunk, "rollout.engine=sglang", environment={"JUDGE_API_KEY": "wrong-key"}, status=2
    )
    assert "401" in output and "wrong-key" not in output and not (tmp_path / "run/logs/sglang-0.log").exists()


@pytest.mark.full
def test_evaluating_an_agent_on_the_local_engine(shrunk, tmp_path):
    results = json.loads(
        megarl("eval", RECIPE, *shrunk, f"data.eval={tmp_path}/train.jsonl", "eval.samples=2", "--json")
    )
    assert set(results["benchmarks"]["train"]["scores"]) == {"mean@2", "pass@2", "majority@2"}
    assert results["metrics"]["eval/agent/turns"] > 1
    (first, *_) = read_jsonl(tmp_path / "run/eval/1/responses.jsonl")
    assert [message["role"] for message in first["responses"][0]["transcript"][:3]] == ["system", "user", "assistant"]
