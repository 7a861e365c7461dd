"""Data files as people and spreadsheets save them."""

import bz2
import csv
import datetime
import gzip
import io
import json
import random

import numpy as np
import openpyxl
import pandas
import pytest

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError
from megarl.data.problems import read_problems
from megarl.data.reading import text as limits
from megarl.data.reading.readers import data_sources
from tests.support.commands import megarl, write_live_config
from tests.support.tiny import write_jsonl

ANSWERS = ["007", "NA", "4,5", "1e3", "null", "3/4", "TRUE", '"a"; b', "π"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def read(path, **settings):
    found = read_problems(*data_sources("", str(path)), DataConfig(**settings), needs_answer=True)
    return [(problem.prompt, problem.answer) for problem in found.problems], len(found.skipped)


def untidy_file(rng, folder, rows):
    names = rng.choice([["prompt", "answer"], ["Question ", " Final Answer"], ["PROBLEM", "ground-truth"]])
    kind, text = rng.choice(["csv", "tsv", "jsonl", "json"]), io.StringIO()
    if kind.endswith("sv"):
        separator = "\t" if kind == "tsv" else rng.choice(",;|")
        writer = csv.writer(text, delimiter=separator, lineterminator="\n", quoting=rng.choice([0, csv.QUOTE_ALL]))
        writer.writerows(rng.choice([[], [["Sums, part 2"], []], [["Question", ""], ["", ""]]]))
        left, right, order = [""] * rng.randrange(2), [""] * rng.randrange(2), rng.choice([1, -1])
        for row in [names, *rows]:
            writer.writerows([[*left, *row[::order], *right], *rng.choice([[], [], [[]], [["", ""]]])])
    else:
        records = [dict(zip(names, row, strict=True)) for row in rows]
        lines = [json.dumps(record, ensure_ascii=False) + rng.choice(["\n", " \n\n"]) for record in records]
        text.write(json.dumps(records, indent=1) if rng.random() < 0.5 else "".join(lines))
    content = text.getvalue().replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(rng.choice(ENCODINGS))
    is_packed = rng.random() < 0.3
    path = folder / f"data.{rng.choice([kind, kind.upper()])}{'.gz' * is_packed}"
    path.write_bytes(gzip.compress(content) if is_packed else content)
    return path


def test_any_mix_of_habits_gives_the_result_of_the_clean_file(tmp_path):
    for seed in range(400):
        rng = random.Random(seed)
        prompts = (
            "Q" + "".join(rng.choices(['"', ",", ";", "\n", "\t", "|", "é", " ", "7"], k=6)) + "?" for _ in ANSWERS
        )
        rows = list(zip(prompts, ANSWERS, strict=True))
        assert read(untidy_file(rng, tmp_path, rows)) == (rows, 0), seed


def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path):
    for seed in range(600):
        rng = random.Random(seed)
        path = untidy_file(rng, tmp_path, [(f"Q{n}", answer) for n, answer in enumerate(ANSWERS)])
        content, at = path.read_bytes(), rng.randrange(path.stat().st_size)
        path.write_bytes(content[:at] + rng.choice([b"", rng.randbytes(2) + content[at:], b'"' + content[at:]]))
        try:
            assert read(path)[0], seed
        except UserError as error:
            assert path.name in str(error), seed


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,answer\nq,1\nq,4,5\n", "line 3 has more cells than the header"),
        ("a.csv", b'Title\nprompt,answer\n"q,1\nr,2\n', "line 3: unexpected end of data"),
        ("a.csv", b"prompt,answer,answer\nq,1,2\n", "line 1 has two columns named answer"),
        ("a.csv", b"prompt,Answer,answer\nq,1,2\n", "line 2 has two different fields that both mean answer"),
        ("a.csv", b"q,1\nr,2\n", "none of its first lines is a header"),
        ("a.csv", "prompt,answer\ncafé,1\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'{"prompt": "a", "answer": 1}\n' * 9)[:-9], "cut short"),
        ("a.jsonl", b'{"prompt": "a", "answer": ' + b"[" * 101 + b"]" * 101 + b"}", "line 1 is nested more than 100"),
        ("a.json", b"[" * 10**6, "nested more than 100"),
        ("a.jsonl.gz", gzip.compress(b" " * (limits.MAX_LINE + 9), 1), "line 1 is longer than 67,108,864"),
    ],
    ids=range(10),
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_place(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_no_row_is_dropped_uncounted(tmp_path):
    (tmp_path / "a.csv").write_text(
        'Task,Answer\nq,1\nr,\ns\nTask,Answer\n,2\n"[{""role"": ""user"", ""content"": ""t""}]",3\n'
    )
    assert read(tmp_path / "a.csv", prompt_key="Task") == ([("q", "1"), ([{"role": "user", "content": "t"}], "3")], 4)
    write_jsonl(
        tmp_path / "b.jsonl", [{"prompt": "q", "answer": float("nan")}, {"Prompt": "r", "Metadata": {"Answer": 1}}]
    )
    assert read(tmp_path / "b.jsonl") == ([("r", "1")], 1)


@pytest.mark.parametrize(
    ("name", "pack"), [("a.csv", gzip.compress), ("a.csv.gz", bytes), ("a.csv.bz2", bz2.compress), ("a.csv", bytes)]
)
def test_the_contents_tell_the_compression_and_no_encoding_is_guessed(name, pack, tmp_path):
    (tmp_path / name).write_bytes(pack("prompt,answer\ncafé,1\n".encode()))
    assert read(tmp_path / name) == ([("café", "1")], 0)
    (tmp_path / name).write_bytes(pack(("prompt,answer\r\n" + "q,1\r\n" * 5000 + "café,1\r\n").encode("cp1252")))
    with pytest.raises(UserError, match="line 5002 is not UTF-8"):
        read(tmp_path / name)


@pytest.mark.parametrize("as_list", [list, lambda items: np.array(items, object)], ids=["list", "array"])
def test_what_pandas_wrote_from_a_chat_or_a_list_is_that_value(as_list, tmp_path):
    """A frame that was read from parquet holds arrays, which print without commas."""
    chat = [{"role": "system", "content": "Don't guess."}, {"role": "user", "content": 'Add "7"\nand \\frac{1}{2}.'}]
    answers = [as_list(["Danube"]), as_list(["iron", "it's Fe"]), {"target": as_list(["a", "b"])}]
    columns = {"prompt": [as_list(chat)] * 3, "answer": answers, "choices": [as_list([8, 9])] * 3}
    pandas.DataFrame(columns).to_csv(tmp_path / "a.csv")
    found = read_problems(*data_sources("", str(tmp_path / "a.csv")), DataConfig(), needs_answer=True)
    assert [(problem.prompt, problem.answer, problem.extra_info) for problem in found.problems] == [
        (chat, answer, {"choices": [8, 9]}) for answer in ["Danube", ["iron", "it's Fe"], {"target": ["a", "b"]}]
    ]


def test_other_cells_in_brackets_stay_text(tmp_path):
    texts = ["[0, 1]", "[5]", "{1, 2}", '["a", "b"]', "[x', y']", "[]", "['a', ...]"]
    rows = [("['b', 'a']", text) for text in texts]
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([("prompt", "answer"), *rows])
    assert read(tmp_path / "a.csv") == (rows, 0)


@pytest.mark.parametrize(
    "rows",
    [
        [('"Hamlet was by whom?', "Shakespeare"), ("1+1?", "2"), ('How many cm is 12"', "30.48"), ("2+2?", "4")],
        [('"Hamlet" was written by whom?', "Shakespeare")],
        [("1+1?", "2"), ("Which mark is this?", '"'), ("2+2?", "4")],
        [("Its first word?", '"To'), ("Its last word?", 'be"')],
    ],
)
def test_a_tsvs_quotes_never_swallow_rows(rows, tmp_path):
    (tmp_path / "a.tsv").write_text("".join(f"{q}\t{a}\n" for q, a in [("question", "answer"), *rows]))
    assert read(tmp_path / "a.tsv") == (rows, 0)


def test_a_tsv_that_quotes_its_cells_is_held_to_that(tmp_path):
    code = "def f():\n\treturn 1"
    (tmp_path / "a.tsv").write_text(f'id\tprompt\tanswer\tlevel\n1\t"{code}"\t1\t2\n')
    assert read(tmp_path / "a.tsv") == ([(code, "1")], 0)
    (tmp_path / "a.tsv").write_text('prompt\tanswer\n"Say ""a"""\ta\n"Cut sh')
    with pytest.raises(UserError, match="line 3: unexpected end of data"):
        read(tmp_path / "a.tsv")


def test_a_cell_of_a_single_column_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nfirst\nid|prompt|score\nlast\n")
    found = read_problems(*data_sources("", str(tmp_path / "a.csv")), DataConfig(), needs_answer=False)
    assert [problem.prompt for problem in found.problems] == ["first", "id|prompt|score", "last"]
    (tmp_path / "a.csv").write_text("Question\nprompt,answer\nPart one\nq,1\n")
    assert read(tmp_path / "a.csv") == ([("q", "1")], 1)


def write_workbook(path, answers, sheets=("Sums",)):
    """`answers` are pairs of a value and its number format. A sheet of notes comes first."""
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for sheet in map(book.create_sheet, sheets):
        for row in [["Question"], [], [None, "Question", "Answer"]]:
            sheet.append(row)
        for answer, number_format in answers:
            sheet.append([None, "q", answer])
            sheet.cell(sheet.max_row, 3).number_format = number_format
    book.save(path)
    return path


def test_a_workbook_is_read_as_its_cells_show(tmp_path):
    cells = {"22": (22.0, "General"), "0.3": (0.1 + 0.2, "General"), "0.00001": (1e-5, "0.00"), "NA": ("NA", "@")}
    cells |= {"007": (7, "000"), "12.5%": (0.125, "0.0%"), "5": (5, '0"%"'), "TRUE": (True, "General")}
    path = write_workbook(tmp_path / "q.xlsx", [*cells.values(), (None, "General")])
    assert read(path) == ([("q", text) for text in cells], 1)


@pytest.mark.parametrize(
    ("answer", "sheets", "message"),
    [
        ((datetime.date(2024, 3, 4), "d-mmm"), ["Sums"], "cell C4 holds a date"),
        (("#DIV/0!", "General"), ["Sums"], "cell C4 holds the error #DIV/0!"),
        ((1, "General"), ["Train", "Test"], "several sheets of problems: Train, Test"),
        ((1, "General"), [], "none of its first lines is a header"),
    ],
)
def test_a_workbook_that_is_ambiguous_or_broken_is_refused(answer, sheets, message, tmp_path):
    path = write_workbook(tmp_path / "q.xlsx", [answer], sheets)
    with pytest.raises(UserError, match=message):
        read(path)


def test_a_file_that_holds_no_workbook_is_refused(tmp_path):
    path = write_workbook(tmp_path / "q.xlsx", [(1, "General")])
    empty_archive = b"PK\x05\x06" + bytes(18)
    for content in (path.read_bytes()[:-100], empty_archive, b"prompt,answer\nq,1\n"):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"not a readable xlsx file.*Save it again"):
            read(path)


def test_data_check_shows_rendered_prompts_lengths_and_duplicates(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    conf.write_text(conf.read_text().replace("data:\n", "data:\n  chat: true\n"))
    (tmp_path / "a.csv").write_text("prompt,answer\nq,1\nq,1\nq,2\nlong,3\n")
    output = megarl("data", "check", tmp_path / "a.csv", "--conf", conf)
    assert (
        "prompt: <|start|>user\nq<|end|>" in output
        and "tokens in a prompt: min 20, median 20, 99% 20, max 23" in output
    )
    assert "2 rows repeat an earlier prompt, 1 of them with a new answer" in output
