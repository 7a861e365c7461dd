"""`megarl grade`, with built-in rewards and with reward files."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from megarl.cli.main import main
from tests.support.tiny import read_jsonl, write_jsonl

CASES = Path(__file__).parents[1] / "cases"
RIGHT, WRONG = {"correct": True, "reward": 1}, {"correct": False, "reward": 0}
FAILED = {"correct": False, "reward": None, "status": "error"}


@pytest.fixture
def grade(tmp_path, capfd):
    """Run the command on a file or on rows, with the source of a reward file if there is one."""

    def run(rows, *overrides, source=None, status=0):
        path = rows if isinstance(rows, Path) else write_jsonl(tmp_path / "rows.jsonl", rows)
        if source:
            (tmp_path / "reward.py").write_text(source)
            overrides = (*overrides, f"reward.path={tmp_path}/reward.py")
        with pytest.raises(SystemExit) as ended:
            main(["grade", str(path), "reward.workers=1", *overrides, "--json"])
        output, errors = capfd.readouterr()
        assert ended.value.code == status, errors
        lines = [json.loads(line) for line in output.splitlines()]
        return SimpleNamespace(lines=lines, correct=[line["correct"] for line in lines], errors=errors)

    return run


@pytest.mark.parametrize(
    ("cases", "overrides"),
    [
        (["e-notation", "tiny-numbers", "percent", "dropped-tail", "box-in-think", "answer-line"], []),
        (["target-dict"], ["reward.name=exact_match"]),
    ],
    ids=["math", "exact_match"],
)
def test_cases_of_built_in_rewards(cases, overrides, grade):
    rows = [row for case in cases for row in read_jsonl(CASES / case / "rows.jsonl")]
    graded = zip(rows, grade(rows, *overrides).lines, strict=True)
    assert [row for row, line in graded if line != (RIGHT if row["want"] else WRONG)] == []


@pytest.mark.parametrize(
    ("reward", "rows", "expected"),
    [
        ("acc-key/reward.py", "rows.jsonl", [{"correct": True, "reward": 0.9}, WRONG]),
        ("async-reward/reward.py", "rows.jsonl", [RIGHT, WRONG]),
        ("extra-info-none/reward.py", "rows.jsonl", [RIGHT, WRONG]),
        ("reward-child-process/guarded.py", "right.jsonl", [RIGHT, RIGHT]),
        ("reward-base-exception/own.py", "in.jsonl", [RIGHT, FAILED, RIGHT]),
        pytest.param("reward-base-exception/library.py", "in.jsonl", [RIGHT, FAILED, RIGHT], marks=pytest.mark.full),
    ],
)
def test_cases_of_reward_files(reward, rows, expected, grade):
    assert grade((CASES / reward).with_name(rows), f"reward.path={CASES / reward}").lines == expected


def test_a_trl_function_gets_a_rows_prompt_and_columns_as_in_training(grade):
    source = """
def reward_func(prompts, completions, answer, data_source, entryPoint, level, **columns):
    assert prompts == [[{"role": "user", "content": "2 + 2?"}]]
    assert (data_source, entryPoint, level) == (["sums"], [None], [3]) and "response" not in columns
    return [int(completion[0]["content"]) == number for completion, number in zip(completions, answer)]
"""
    chat = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "It is 4."}]
    row = {"messages": chat, "answer": 4, "data_source": "sums", "entryPoint": None, "extra_info": {"level": 3}}
    assert grade([row | {"response": response} for response in "45"], source=source).lines == [RIGHT, WRONG]


def test_a_row_whose_prompt_cannot_be_read_is_graded_without_it(grade):
    others = [{"problem": 7}, {"prompt": [5, 6]}, {"messages": [{"role": "assistant", "content": None}]}]
    result = grade([{"response": "Oslo", "answer": "Oslo"} | fields for fields in others], "reward.name=exact_match")
    assert result.correct == [True] * 3 and "3 rows are graded without their prompt" in result.errors


def test_a_chat_that_ends_with_the_response_gives_no_answer(grade):
    chat = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "\\boxed{3}"}]
    assert "and an `answer`" in grade([{"messages": chat, "response": "\\boxed{3}"}], status=2).errors


def test_a_reward_file_needs_no_answer(grade):
    source = "def compute_score(solution_str, extra_info): return solution_str in extra_info['tests']"
    assert grade([{"response": response, "tests": ["a"]} for response in "ab"], source=source).lines == [RIGHT, WRONG]


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        ("auto", [False, True, False, True]),
        ("none", [True, True, True, True]),
        ("['[THINK]','[/THINK]']", [True, False, True, True]),
    ],
)
def test_reasoning_markers(markers, expected, grade):
    rows = [
        {"response": "<think><answer>Oslo</answer>"},
        {"response": "[THINK]<answer>Oslo</answer>"},
        {"response": "<answer>Oslo</answer>", "prompt": "Where?\n<think>\n"},
        {"response": "Hm.</think><answer>Oslo</answer>", "prompt": "Where?\n<think>\n"},
    ]
    graded = grade(
        [row | {"answer": "Oslo"} for row in rows], "reward.name=exact_match", f"reward.reasoning_markers={markers}"
    )
    assert graded.correct == expected


@pytest.mark.parametrize(("form", "expected"), [("auto", [True, False]), ("answer_line", [False, True])])
def test_the_answers_form_follows_a_chat_or_the_setting(form, expected, grade):
    row = {"prompt": [{"role": "user", "content": 'Where? Name the city after "####".'}], "answer": "Oslo"}
    rows = [row | {"response": f"In Norway.\n{marker} Oslo"} for marker in ("####", "Answer:")]
    assert grade(rows, "reward.name=exact_match", f"reward.answer_form={form}").correct == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("os._exit(0)", "the reward process died with status 0"),
        ("return {'score': 0, 'correct': 'False'}", "TypeError: `correct` must be True or False, not the text 'False'"),
        ("raise ValueError('\\x1b[2J')", "ValueError: \\x1b[2J"),
    ],
)
def test_when_every_row_fails_the_cause_is_shown_and_the_status_says_so(body, cause, grade):
    graded = grade([{"response": "a"}], source=f"import os\ndef reward_func(solution_str): {body}", status=1)
    assert graded.lines == [FAILED] and "\x1b" not in graded.errors
    assert graded.errors.endswith(f"error: The reward failed on 1 of 1 rows. On row 1: {cause}\n")


def test_when_some_rows_fail_there_is_a_warning(grade):
    source = "def reward_func(solution_str): return print(solution_str) or int(solution_str)"
    graded = grade([{"response": response} for response in ("1", "one", "0")], source=source)
    assert graded.lines == [RIGHT, FAILED, WRONG]
    assert "warning: The reward failed on 1 of 3 rows. On row 2: ValueError: invalid literal" in graded.errors


def test_the_example_reward_file(grade):
    rows = [{"response": response, "answer": 22} for response in ("\\boxed{22}", "\\boxed{21}", "22")]
    graded = grade(rows, f"reward.path={CASES.parents[1]}/examples/reward_file.py")
    assert [line["reward"] for line in graded.lines] == [1, 0.1, 0]
