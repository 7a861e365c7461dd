"""What a row's columns become: the prompt, the answer, the solution, `extra_info` and the template's fields."""

import pickle
from datetime import datetime
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest

from megarl.config.schema import DataConfig
from megarl.core.errors import UserError
from megarl.data.problems import read_problems
from megarl.data.reading.readers import data_sources
from megarl.data.template import fill_template
from tests.support.tiny import write_jsonl

USER, REPLY = {"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": "It is \\boxed{4}."}
MMLU = {"question": "Which of these is a prime?", "choices": ["8", "9", "11", "15"], "answer": 2}


def read_file(path, limit=None, **settings):
    return read_problems(*data_sources("", str(path)), DataConfig(**settings), needs_answer=True, limit=limit)


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **settings: read_file(write_jsonl(tmp_path / "rows.jsonl", rows), **settings)


@pytest.fixture
def fill(read):
    def fill(template, row):
        (problem,) = read(row, template=template).problems
        return fill_template(template, problem.question, problem)

    return fill


def test_a_closing_assistant_message_is_the_solution_and_not_the_prompt(tmp_path):
    system, follow_up = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Again?"}
    chats = [[USER, REPLY], [system, USER, REPLY, follow_up, REPLY], [USER, REPLY, follow_up], [system, REPLY]]
    rows = [{"messages": chat, "answer": answer} for chat, answer in zip(chats, ["4", None, "4", "4"], strict=True)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    file = read_file(tmp_path / "train.parquet")
    assert [(problem.prompt, problem.answer, problem.solution) for problem in file.problems] == [
        ([USER], "4", REPLY["content"]),
        ([system, USER, REPLY, follow_up], "4", REPLY["content"]),
        ([USER, REPLY, follow_up], "4", None),
    ]
    assert file.skipped == [f"{tmp_path}/train.parquet, row 4 has no prompt"]


@pytest.mark.parametrize(
    ("row", "answer_field", "raw_answer", "solution"),
    [
        ({"Final Answer": 4}, "Final Answer", 4, None),
        ({"answer": "2 + 2\n#### 4"}, "answer", "2 + 2\n#### 4", "2 + 2\n#### 4"),
        ({"solution": "So \\boxed{4}."}, "solution", "So \\boxed{4}.", "So \\boxed{4}."),
        ({"answer": ["4"], "solution": "4"}, "answer", ["4"], None),
        (
            {"reward_model": {"ground_truth": "4"}, "extra_info": {"answer": "2 + 2\n#### 4"}},
            "reward_model.ground_truth",
            "4",
            "2 + 2\n#### 4",
        ),
    ],
)
def test_the_answers_column_and_the_worked_solution(row, answer_field, raw_answer, solution, read):
    (problem,) = read({"prompt": "q"} | row).problems
    assert problem.answer == "4"
    assert (problem.answer_field, problem.raw_answer, problem.solution) == (answer_field, raw_answer, solution)


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("0.00001", "0.00001"),
        ("2.5e-7", "0.00000025"),
        ("1e16", "10000000000000000"),
        ("[-3E-5]", "-0.00003"),
        ("27.0", "27.0"),
        ("1.50", "1.5"),
        ("3.14159265358979323846", "3.14159265358979323846"),
        ("123456789012345678901234567890", "123456789012345678901234567890"),
        ("1e-330", f"0.{'0' * 329}1"),
        ("1e999999999", "1e+999999999"),
    ],
)
def test_a_number_becomes_text_with_all_its_digits(written, text, tmp_path):
    line = f'{{"prompt": "q", "answer": {written}, "weight": 0.50}}'
    for name, content in [("a.jsonl", line), ("a.json", f"[{line}]")]:
        (tmp_path / name).write_text(content)
        (problem,) = read_file(tmp_path / name).problems
        assert (problem.answer, problem.extra_info) == (text, {"weight": 0.5})
        assert type(pickle.loads(pickle.dumps(problem.extra_info["weight"]))) is float


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [(0.1, pyarrow.float32(), "0.1"), (1e-7, pyarrow.float64(), "0.0000001"), (Decimal("1E-8"), None, "0.00000001")],
)
def test_parquets_numbers_become_text(value, kind, text, tmp_path):
    table = pyarrow.table({"prompt": ["q"], "answer": pyarrow.array([value], kind)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read_file(tmp_path / "a.parquet").problems[0].answer == text


def test_parquets_columns_are_plain_python_values(tmp_path):
    made = pyarrow.array([datetime(2024, 3, 4)], pyarrow.timestamp("ns"))
    table = pyarrow.table({"prompt": ["q"], "answer": ["a"], "made": made, "tests": [[1]], "meta": [{"a": 1}]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    values = read_file(tmp_path / "a.parquet").problems[0].extra_info.values()
    assert [(type(value), value) for value in values] == [
        (datetime, datetime(2024, 3, 4)),
        (list, [1]),
        (dict, {"a": 1}),
    ]


def test_other_columns_arrive_in_extra_info_under_their_own_names(read):
    others = {"tests": ["assert f(1)"], "entryPoint": "f", "hint": None}
    row = {"prompt": "q", "metadata": {"answer": "a", "year": 1}, "data_source": "s", "level": 1} | others
    infos = [{"level": 2}, '{"level": 2}', "easy", None]
    common = others | {"metadata": {"year": 1}}
    assert [problem.extra_info for problem in read(*(row | {"extra_info": info} for info in infos)).problems] == [
        common | {"level": 2},
        common | {"level": 2},
        common | {"level": 1, "extra_info": "easy"},
        common | {"level": 1},
    ]


def test_a_range_in_a_tables_cell_is_no_list(tmp_path):
    (tmp_path / "a.csv").write_text('question,answer,range,product,array,sum\nq,1,[1-3],[3(2)],[ 1 -3],"[1,000]"\n')
    assert read_file(tmp_path / "a.csv").problems[0].extra_info == {
        "range": "[1-3]",
        "product": "[3(2)]",
        "array": [1, -3],
        "sum": "[1,000]",
    }


def test_the_fields_that_nothing_uses_are_listed(read, sample_data):
    assert read(MMLU).unused_fields == ["choices"]
    assert read(MMLU, template="{question}\n{choices}").unused_fields == []
    assert read(MMLU, template="{choices}").unused_fields == ["question"]
    svamp = {"ID": "a", "Body": "b", "Question": "q", "Answer": 1, "__index_level_0__": 0, "solution": "s"}
    nested = {"problem": "q", "question": "q", "metadata": {"answer": 1, "unit": "kg"}}
    assert read(svamp, nested).unused_fields == ["Body", "metadata.unit"]
    assert read({"problem": "2 + 2", "messages": [USER, REPLY], "answer": 4}).unused_fields == []
    assert read_file(sample_data / "verl_gsm8k_train.parquet").unused_fields == []


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{Body} {question}", "{question} {prompt} Q"),
        ("{body}|{meta.Level}|{meta.tags[1]}|{extra_info.split}|{data_source}", "{question} {prompt}|0.00001|b|dev|s"),
        ("{prompt}\n{meta.tags}\n{empty}.", "Q\na\nb\n."),
        (r"{prompt}\n{unit} {A} {Long Name}", r"Q\nkg first long"),
        (r"{prompt} {{unit}} \text{{row.unit}} {row.answer}", r"Q {unit} \text{kg} 42"),
    ],
)
def test_a_template_names_any_field(template, text, fill):
    row = {"question": "Q", "answer": 42, "Body": "{question} {prompt}", "unit": "kg", "empty": None, "A": "first"}
    row |= {"meta": {"level": 1e-5, "tags": ["a", "b"]}, "extra_info": {"split": "dev"}, "data_source": "s"}
    assert fill(template, row | {"long_name": "long"}) == text


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{} \boxed{answer} \\boxed{answer} boxed{answer} \boxed{{answer}} \boxed{\text{final {answer}}}",
        r"\frac{a}{b} \dfrac{unit}{answer} \sqrt[3]{unit} \begin{array}{cc} \operatorname*{max} \{unit\}",
        "x_{max} e^{unit} ${ab}^2$ {x} {1, 2} {0} {your answer} {final answer} {} } {",
        '{"answer": "..."} {{"answer": 1}}',
    ],
)
def test_latex_and_other_braces_stay_text(text, fill):
    row = {"prompt": "Q", "answer": "42", "final_answer": "42", "a": "1", "b": "2", "unit": "kg"}
    assert fill(f"{{prompt}} {text}", row) == f"Q {text}"


@pytest.mark.parametrize(
    ("choices", "text"),
    [
        (["Iron", "Neon"], "A. Iron\nB. Neon"),
        ([8, 0.5], "A. 8\nB. 0.5"),
        (["A)8", "B)9"], "A)8\nB)9"),
        (["A. Lincoln", "G. Washington"], "A. A. Lincoln\nB. G. Washington"),
        ({"text": ["Iron", "Neon"], "label": ["1", "2"]}, "1. Iron\n2. Neon"),
        ([{"label": "A", "text": "Iron"}], "A. Iron"),
        ({"A": "Iron", "B": "Neon", "C": None}, "A. Iron\nB. Neon"),
    ],
)
def test_choices_come_one_on_a_line_with_their_letters(choices, text, fill):
    assert fill("{question}\n{choices}", MMLU | {"choices": choices}) == f"{MMLU['question']}\n{text}"


def test_fields_alone_make_a_prompt(tmp_path):
    (tmp_path / "a.csv").write_text("Pairs\npremise,hypothesis,label\nP,H,yes\n,,no\n")
    file = read_file(tmp_path / "a.csv", template="{premise}, so {hypothesis}?", answer_key="label")
    assert [(problem.prompt, problem.answer) for problem in file.problems] == [("P, so H?", "yes")]
    assert len(file.skipped) == 1


@pytest.mark.parametrize(
    ("template", "rows", "message"),
    [
        ("Solve {question}", [{"prompt": "q", "answer": 1}], "names {question}, and .*line 1 has no such.*{prompt}"),
        ("{prompt} {choises}", [MMLU], "Did you mean {choices}.*write {{choises}}"),
        ("{prompt} {choices}", [MMLU, {"question": "q", "answer": 1}], "line 2 has no such field"),
        ("{prompt} {E}", [MMLU, MMLU | {"E": "e"}], "only some rows have.*line 2"),
        ("{prompt} Answer: {answer}", [MMLU], "answer into its prompt.*{{answer}}.*{row.answer}"),
        ("{messages}", [{"messages": [USER, REPLY]}], "names a whole chat"),
        ("{x}", [MMLU], "must contain {prompt}"),
        ("{prompt} {hint}", [MMLU | {"hint": "\ud83d"}], "line 1: the hint holds a lone surrogate"),
    ],
)
def test_a_template_that_cannot_be_filled_is_refused(template, rows, message, read):
    with pytest.raises(UserError, match=message):
        read(*rows, template=template)


@pytest.mark.parametrize(
    ("row", "what"),
    [
        ({"prompt": "a", "answer": "x\ud83d"}, "answer"),
        ({"prompt": "a", "answer": ["x", "\ud83d"]}, "answer"),
        ({"prompt": "a\ud83d", "answer": "x"}, "prompt"),
        ({"prompt": [USER | {"content": "\ude00"}], "answer": "x"}, "prompt"),
    ],
)
def test_a_lone_surrogate_is_refused_with_its_line(row, what, read):
    with pytest.raises(UserError, match=f"line 2: the {what} holds a lone surrogate"):
        read({"prompt": "a whole pair: 😀", "answer": "x", "note": "\ud83d"}, row)


def test_a_limit_reads_no_further(tmp_path):
    for name in ("a.jsonl", "a.json"):
        (tmp_path / name).write_text('{"prompt": "q", "answer": 1}\n' * 3 + "broken")
        assert len(read_file(tmp_path / name, limit=3).problems) == 3
