"""Reading problems, making prompts, ordering them, and reading saved rollouts."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from megarl.config.schema import DataConfig
from megarl.data.problems import read_problems
from megarl.data.prompts import load_prompts
from megarl.data.stream import PromptStream
from megarl.errors import UserError
from megarl.models.folder import open_model
from megarl.records import Ledger
from megarl.rollout.replay import Replay
from tests.support.equality import replay_config
from tests.support.tiny import make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer()
CHAT = [{"role": "user", "content": "hi"}]


def texts(path, limit=200, **settings):
    prompts = load_prompts([path], DataConfig(**settings), TOKENIZER, limit, needs_answer=True)
    return [TOKENIZER.decode(ids) for ids in prompts.ids], prompts.overlong


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("prompt", "settings", "text"),
    [
        ("hi", {}, "hi"),
        ("hi {x}", {"template": "\\boxed{1} {prompt}!"}, "\\boxed{1} hi {x}!"),
        ("hi", {"chat": True}, "<|start|>user\nhi<|end|>\n<|start|>assistant\n"),
        (
            CHAT,
            {"system": "s", "template": "{prompt}!"},
            "<|start|>system\ns<|end|>\n<|start|>user\nhi!<|end|>\n<|start|>assistant\n",
        ),
    ],
)
def test_plain_and_chat_prompts(suffix, prompt, settings, text, tmp_path):
    records, path = [{"prompt": prompt, "answer": "1"}] * 2, tmp_path / f"data.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        write_jsonl(path, records)
    assert texts(path, **settings) == ([text] * 2, 0)


@pytest.mark.parametrize(
    ("overlong", "kept"), [("drop", ["123"]), ("cut_left", ["123", "345"]), ("cut_right", ["123", "123"])]
)
def test_overlong_prompts_are_counted(overlong, kept, tmp_path):
    path = write_jsonl(tmp_path / "d.jsonl", [{"prompt": p, "answer": 0} for p in ("123", "12345")])
    assert texts(path, 3, overlong=overlong) == (kept, 1)
    with pytest.raises(UserError, match="problem 2 has 5 tokens"):
        texts(path, 3, overlong="error")
    with pytest.raises(UserError, match="Every prompt"):
        texts(path, 2)


def test_answers_and_their_fields(tmp_path):
    records = [
        {"question": "q", "answer": "2 + 3 = 5\n#### 5"},
        {"problem": "q", "answer": 0},
        {"prompt": CHAT, "reward_model": {"ground_truth": "007"}, "data_source": "s", "extra_info": {"a": 1}},
    ]
    path = tmp_path / "mine.jsonl"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, records))).encode())
    problems = list(read_problems(path, DataConfig(), needs_answer=True))
    assert [(p.answer, p.source, p.extra_info) for p in problems] == [
        ("5", "mine", None),
        ("0", "mine", None),
        ("007", "s", {"a": 1}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no problems"),
        (b"[1]", "line 1 must be one JSON object"),
        (b'{"prompt": "\xff"}', "line 1 is not UTF-8"),
        (b'{"text": "a"}', "no prompt; its fields are text.*data.prompt_key"),
        (b'{"prompt": "a", "answer": 1}\n\n{"prompt": "a"}', "line 3 has no answer"),
        (b'{"prompt": [1], "answer": 1}', "a prompt is text, or a list of messages"),
        (b'{"prompt": "\\ud800", "answer": 1}', "problem 1 cannot be made a prompt"),
    ],
)
def test_broken_files(content, message, tmp_path):
    (tmp_path / "d.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        texts(tmp_path / "d.jsonl")
    (tmp_path / "d.parquet").write_bytes(content)
    with pytest.raises(UserError, match=r"d\.parquet"):
        texts(tmp_path / "d.parquet")


@pytest.mark.parametrize(("name", "count"), [("gsm8k_train.jsonl", 300), ("verl_gsm8k_train.parquet", 200)])
def test_published_files(name, count, sample_data):
    answers = [problem.answer for problem in read_problems(sample_data / name, DataConfig(), needs_answer=True)]
    assert len(answers) == count
    assert all(answer.replace(",", "").lstrip("-").isdigit() for answer in answers)


def test_each_epoch_is_another_order_and_the_last_step_is_short():
    stream = PromptStream(10, seed=0, shuffle=True, epochs=2, ledger=Ledger())
    steps = [stream.issue(6) for _ in range(5)]
    assert [len(step) for step in steps] == [6, 6, 6, 2, 0]
    order = [stream.problem_at(position) for step in steps for position in step]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    other_seed = PromptStream(10, 1, True, None, Ledger())
    assert order[10:] != order[:10] != [other_seed.problem_at(position) for position in range(10)]


def test_prompts_in_flight_at_a_save_are_issued_again():
    first = PromptStream(10, 0, True, 1, Ledger())
    _in_flight, trained = first.issue(3), first.issue(3)
    second = PromptStream(10, 0, True, 1, first.settle(trained))
    assert second.remaining == 7
    assert sorted([*trained, *second.issue(2), *second.issue(9)]) == list(range(10))
    with pytest.raises(UserError, match="trained on 10 problems"):
        PromptStream(9, 0, True, 1, first.ledger)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": None}, "line 2: `group` must be a whole number, and is missing"),
        ({"reward": "1"}, "`reward` must be a number"),
        ({"reward": float("nan")}, "`reward` must be finite"),
        ({"prompt_ids": []}, "`prompt_ids` is empty"),
        ({"output_ids": [-1]}, "`output_ids` must be ids below 261"),
        ({"logprobs": [0, 0]}, "a number for each"),
        ({"format_version": 2}, "Upgrade megarl"),
        ({"reward": 2}, "episode 0 in group 0 differ in reward"),
    ],
)
def test_broken_saved_rollouts(change, message, tiny, tmp_path):
    row = {"group": 0, "episode": 0, "prompt_ids": [1], "output_ids": [2], "reward": 1}
    config = replay_config(tmp_path, tiny(), steps=[[row, row | change]])
    with pytest.raises(UserError, match=message):
        Replay(config, open_model(tiny(), "").architecture, Ledger()).next(1)
