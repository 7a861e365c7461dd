"""Supervised runs and branches, and whole runs from Python."""

import shutil

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import megarl
from megarl.core.errors import UserError
from tests.data.test_supervised_rows import chat
from tests.support import commands, oracle
from tests.support.equality import SETTINGS, assert_matches_oracle, replay_config
from tests.support.ranks import make_config, replay
from tests.support.tiny import read_jsonl, write_jsonl

CHATS = [chat(*(f"{n} and {turn}" * (1 + n % 3) for turn in range(2 + n % 3 * 2))) for n in range(7)]


def supervised_config(folder, model, settings=None):
    train, held_out = (
        write_jsonl(folder / name, [{"messages": messages} for messages in part])
        for name, part in (("train.jsonl", CHATS[:5]), ("eval.jsonl", CHATS[5:]))
    )
    own = {"algorithm.name": "sft", "data.train": train, "data.eval": held_out, "rollout.prompts": 3}
    return make_config(folder, {"model.path": model, **SETTINGS, **own, **(settings or {})})


def turns(model, chats):
    """Return a row for each assistant turn, from transformers' own tokenization of the chat."""
    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    for group, messages in enumerate(chats):
        for end in range(2, len(messages) + 1, 2):
            prompt = tokenizer.apply_chat_template(messages[: end - 1], add_generation_prompt=True)["input_ids"]
            whole = tokenizer.apply_chat_template(messages[:end])["input_ids"]
            rows.append({"group": group, "prompt_ids": prompt, "output_ids": whole[len(prompt) : -1]})
    return rows


def held_out_loss(folder):
    model = oracle.load_hf(folder).requires_grad_(False)
    logprobs = [oracle.score(model, row["prompt_ids"], row["output_ids"])[0] for row in turns(folder, CHATS[5:])]
    return -torch.cat(logprobs).mean().item()


@pytest.mark.parametrize(
    "layout",
    [
        {"train.max_tokens": 90},
        pytest.param({"parallel.tp": 2}, marks=pytest.mark.full),
        pytest.param({"parallel.pp": 2, "train.max_tokens": 90}, marks=pytest.mark.full),
        pytest.param({"parallel.cp": 2, "lora.rank": 4, "lora.alpha": 4}, marks=pytest.mark.full),
    ],
)
def test_sft_on_chats_equals_the_oracle_and_reports_the_held_out_loss(layout, tiny, tmp_path):
    config = supervised_config(tmp_path, tiny(), layout | {"data.shuffle": False, "eval.before": False})
    replay(config, 2)
    lines, _ = assert_matches_oracle(config, [turns(tiny(), CHATS[:3]), turns(tiny(), CHATS[3:5])])
    assert lines[-1]["eval/loss"] == pytest.approx(held_out_loss(tmp_path / "run/hf"), rel=1e-5)
    assert lines[0]["train/tokens"] < 0.7 * lines[0]["train/row_tokens"], "a chat's turns must share their history"


def test_sft_on_saved_rollouts_has_a_held_out_loss(tiny, tmp_path):
    held_out = supervised_config(tmp_path, tiny()).data.eval
    replay(replay_config(tmp_path, tiny(), {"algorithm.name": "sft", "data.eval": held_out}))
    first, _, last = read_jsonl(tmp_path / "run/metrics.jsonl")
    expected = [held_out_loss(tiny()), held_out_loss(tmp_path / "run/hf")]
    assert [first["eval/loss"], last["eval/loss"]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("lora", [{}, pytest.param({"lora.rank": 2}, marks=pytest.mark.full)], ids=["full", "lora"])
def test_a_branch_goes_on_as_its_parent_did_and_leaves_it_alone(lora, tiny, tmp_path):
    settings = lora | {"run.steps": 4, "run.save_every": 1, "checkpoint.keep": 9}
    replay(supervised_config(tmp_path, tiny(), settings))
    before = (tmp_path / "run/metrics.jsonl").read_bytes()
    point = shutil.copytree(tmp_path / "run/checkpoints/step-000001", tmp_path / "point")

    def branch(name, more):
        own = {"run.dir": tmp_path / name, "run.branch_from": point}
        replay(supervised_config(tmp_path, tiny() if lora else point, settings | own | more))
        return read_jsonl(tmp_path / name / "metrics.jsonl")

    afresh = branch("afresh", {"run.branch_keeps_data": False, "run.seed": 5, "run.steps": 2})
    assert [(line["step"], line["rollout/rows"] > 3, line["train/updates"]) for line in afresh] == [(2, True, 2)]
    for more, message in [({"run.seed": 5}, "branch_keeps_data=false"), ({"run.steps": 1}, "where this run ends")]:
        with pytest.raises(UserError, match=message):
            branch("refused", more)
    with pytest.raises(UserError, match=r"Did you mean .*step-000004"):
        branch("refused", {"run.branch_from": tmp_path / "run"})

    branch("same", {"run.steps": 2})
    shutil.rmtree(point)  # From now on it resumes from its own checkpoints.
    assert [line["step"] for line in branch("same", {})] == [2, 3, 4]
    torch.testing.assert_close(*(oracle.read_tensors(tmp_path / run / "hf") for run in ("run", "same")), rtol=0, atol=0)
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == before


def test_sft_then_distillation_then_an_evaluation_in_one_process(tiny, tmp_path, capsys):
    warm = megarl.train(supervised_config(tmp_path, tiny()))
    assert warm.dir == tmp_path / "run" and warm.metrics == read_jsonl(warm.dir / "metrics.jsonl")
    assert "held-out loss" in capsys.readouterr().out

    (tmp_path / "rl").mkdir()
    conf = commands.write_live_config(tmp_path / "rl", warm.dir / "checkpoints/step-000002")
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"No answer to {n}"} for n in range(4)])
    settings = ["algorithm.name=distill", f"teacher.path={tiny('qwen2')}", "reward.path=null", f"data.train={prompts}"]
    config = megarl.load_config(conf, settings)
    config.run.steps = 2
    taught = megarl.train(config)
    assert [line["rollout/logprob_gap"] < 1e-4 and line["train/teacher_kl"] > 0 for line in taught.metrics] == [
        True
    ] * 2

    config.model.path, config.data.eval = taught.dir / "hf", str(tmp_path / "rl/train.jsonl")
    assert megarl.evaluate(config)["benchmarks"]["train"]["problems"] == 10


def test_mistakes_are_raised_in_the_caller(tiny, tmp_path):
    for section, name, value, message in [
        ("optim", "lr", -1, "optim.lr must be at least 0"),
        ("optim", "lr", np.float64(-2), "at least 0, not -2.0"),
        ("algorithm", "name", "gspo", "still those of sft"),
        (None, "lora", {"rank": 4}, "lora is a section"),
        ("optim", "rl", 1, "Did you mean optim.lr"),
        ("data", "train", tmp_path / "absent.jsonl", "absent.jsonl does not exist"),
    ]:
        config = supervised_config(tmp_path, tiny())
        setattr(getattr(config, section) if section else config, name, value)
        with pytest.raises(megarl.UserError, match=message):
            megarl.train(config)


def test_data_check_shows_what_is_trained_on(tiny, tmp_path):
    train = supervised_config(tmp_path, tiny()).data.train
    (tmp_path / "sft.yaml").write_text(f"model: {{path: {tiny()}}}\nalgorithm: {{name: sft}}\ndata: {{train: {train}}}")
    output = commands.megarl("data", "check", "--conf", tmp_path / "sft.yaml")
    assert "9 rows, 0 skipped" in output and "answer: 0 and 1<|end|>" in output
