"""Reading problems from files and from the Hub, and making their prompts."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError
from megarl.data.problems import read_problems
from megarl.data.prompts import load_prompts
from megarl.data.reading.readers import data_sources
from tests.support.commands import megarl
from tests.support.tiny import make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer()
CHAT = [{"role": "user", "content": "hi"}]


def read(path):
    return read_problems(*data_sources("", str(path)), DataConfig(), needs_answer=True)


def texts(path, limit=200, **settings):
    prompts = load_prompts(data_sources("", str(path)), DataConfig(**settings), TOKENIZER, limit, needs_answer=True)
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
    problems = read(path).problems
    assert [(p.answer, p.source, p.extra_info) for p in problems] == [
        ("5", "mine", None),
        ("0", "mine", None),
        ("007", "s", {"a": 1}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no problems"),
        (b"7", "line 1 must be one JSON object"),
        (b'{"prompt": "\xff"}', "line 1 is not UTF-8"),
        (b'{"text": "a"}', "no prompt; its fields are text.*data.prompt_key"),
        (b'\n\n{"prompt": "a"}', "line 3 has no answer"),
        (b'{"prompt": [1], "answer": 1}', "a prompt is text, or a list of messages"),
        (b'{"prompt": "\\ud800", "answer": 1}', "line 1: the prompt holds a lone surrogate"),
    ],
)
def test_broken_files(content, message, tmp_path):
    (tmp_path / "d.jsonl").write_bytes(content)
    with pytest.raises(UserError, match=message):
        texts(tmp_path / "d.jsonl")
    (tmp_path / "d.parquet").write_bytes(content)
    with pytest.raises(UserError, match=r"d\.parquet"):
        texts(tmp_path / "d.parquet")


@pytest.mark.parametrize(
    ("name", "rows", "prompt", "answer"),
    [
        ("gsm8k_train.jsonl", 300, "Betty is saving", "5"),
        ("math_rise_val.jsonl", 200, "At a certain amusement", "69"),
        ("math500_orz.json", 300, "Define", "p - q"),
        ("aime24.jsonl", 25, "Let $ABC$", "113"),
        ("aime25.jsonl", 20, "Find the sum", "70"),
        ("amc23.jsonl", 29, "Positive real", "36.0"),
        ("minerva.jsonl", 180, "Each of the two", "1.6"),
        ("olympiad_bench", 150, "", None),
        ("orz_train.json", 300, "$P(x)$", "n = 4"),
        ("deepmath_rekeyed.jsonl", 13, "Let $f", "Yes"),
        ("verl_gsm8k_train.parquet", 200, "", None),
        ("verl_deepscaler_train.parquet", 200, "", None),
        ("asearcher_hotpotqa.parquet", 200, "", None),
        ("asearcher_nq.parquet", 200, "", None),
        ("bamboogle.jsonl", 81, "Who was president", "james madison"),
        ("hotpotqa_distractor.json", 72, "Were Scott", "yes"),
        ("xquad_en.json", 366, "How many points", "308"),
    ],
)
def test_published_files_in_their_own_schemas(name, rows, prompt, answer, sample_data):
    file = read(sample_data / name)
    first = file.problems[0]
    assert (len(file.problems), file.skipped) == (rows, [])
    assert (first.prompt if isinstance(first.prompt, str) else first.prompt[-1]["content"]).startswith(prompt)
    assert isinstance(first.answer, str) and answer in (None, first.answer)


def test_data_check_counts_the_rows_that_it_skips(tmp_path):
    records = [{"q": "a", "answer": 1}, {"q": " ", "answer": 2}, {"q": "c"}, {"q": CHAT, "answer": ["x", "y"]}]
    path = write_jsonl(tmp_path / "lines.json", records)
    examples = [{"prompt": "a", "answer": "1"}, {"prompt": CHAT, "answer": '["x", "y"]'}]
    shown = json.loads(megarl("data", "check", path, "--prompt-key", "q", "--json"))
    assert shown == {"rows": 2, "skipped": 2, "examples": examples}
    assert "line 3 has no answer" in megarl("data", "check", path, "--prompt-key", "q")


def test_a_data_set_by_name(tmp_path, monkeypatch):
    """The datasets library reads a folder laid out like a Hub repository as it reads the repository."""
    write_jsonl(tmp_path / "sums/test.jsonl", [{"question": "1 + 1", "answer": "2"}])
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "answer: 2" in megarl("data", "check", f"hf://{tmp_path}/sums?split=test")
    assert "Unknown split" in megarl("data", "check", f"hf://{tmp_path}/sums", status=2)
