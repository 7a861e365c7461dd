"""Where the built-in rewards find an answer, and what they report."""

import json
import subprocess
import sys
from pathlib import Path
from typing import get_args, get_type_hints

import pyarrow.parquet as pq
import pytest

from megarl.config.schema import RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Problem, ReasoningMarkers, RewardContext
from megarl.rewards.built_in import _REWARDS, extract_answer, gold_response, load_built_in
from megarl.rewards.final_answers import asked_form
from megarl.rewards.gold import is_ambiguous
from megarl.rewards.math import symbolic
from megarl.rewards.short_answers import final_answer
from tests.support.commands import megarl
from tests.support.rewards import built_in_reward
from tests.support.tiny import read_jsonl, write_jsonl

CASES = Path(__file__).parents[1] / "cases"
MATH_CASES = ("e-notation", "tiny-numbers", "percent", "dropped-tail", "box-in-think", "answer-line")
HASHES, LINE = 'Put the result after "####".', "Finish with a line that reads Answer: N"
PROMPTS = ["q", HASHES, LINE, "Use \\boxed{}.", "Reply in <answer></answer> tags.", 'End with "The answer is X".']
PLANETS = {"choices": ["Mars", "Venus", "A gas giant", "Earth"]}


def result(response, gold, prompt="q", context=None, extra_info=None, raw_answer=None, **settings):
    problem = Problem(prompt, gold, "", extra_info, raw_answer=raw_answer)
    scored = load_built_in(RewardConfig(**settings))(problem, response, context or RewardContext())
    return scored if isinstance(scored, dict) else {"score": scored}


def score(*arguments, **settings):
    return result(*arguments, **settings)["score"]


def graded(path, *overrides):
    return [json.loads(line)["correct"] for line in megarl("grade", path, *overrides, "--json").splitlines()]


def test_reported_cases_through_the_command(tmp_path):
    rows = [row for name in MATH_CASES for row in read_jsonl(CASES / name / "rows.jsonl")]
    assert graded(write_jsonl(tmp_path / "rows.jsonl", rows), "reward.workers=1") == [row["want"] for row in rows]
    assert graded(CASES / "target-dict/rows.jsonl", "reward.name=exact_match", "reward.workers=1") == [True, False]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [(1e-05, "10^{-5}", "e-5"), (2.5e-7, "0.00000025", "0"), (1e16, "10^{16}", "16e"), (27.0, "27", "270")],
)
def test_a_gold_answer_may_be_a_float(gold, right, wrong):
    assert (score(f"\\boxed{{{right}}}", gold), score(f"\\boxed{{{wrong}}}", gold)) == (1, 0)


def test_percentages_work_beside_a_reward_file_that_uses_sympys_parser(tmp_path):
    (tmp_path / "reward.py").write_text(
        "from sympy import simplify\n"
        "from sympy.parsing.latex import parse_latex\n"
        "from megarl.data.boxed import last_boxed\n"
        "from megarl.rewards.math_answers import grade\n"
        "def reward_func(solution_str, ground_truth, **_):\n"
        "    if '%' in solution_str:\n"
        "        return grade(last_boxed(solution_str), [ground_truth])\n"
        "    return float(simplify(parse_latex(solution_str) - parse_latex(ground_truth)) == 0)\n"
    )
    responses = ["\\frac{\\sqrt{4}}{8}", "\\frac{1}{5}", "\\boxed{25\\%}", "\\boxed{5\\% \\cdot 5}", "\\boxed{26\\%}"]
    path = write_jsonl(tmp_path / "r.jsonl", [{"response": text, "answer": "\\frac{1}{4}"} for text in responses])
    assert graded(path, f"reward.path={tmp_path}/reward.py", "reward.workers=1") == [True, False, True, True, False]


@pytest.mark.parametrize(
    ("prompt", "form"),
    [
        ("12 boxed lunches lie in a box. Please answer: how many?", None),
        ("#### Problem\nWhat is 2 + 2?", None),
        ("Question: 1 + 1?\nAnswer: 2\n\nQuestion: 2 + 2?\nAnswer:", None),
        ("Question: 1 + 1?\nAnswer: It is 2.\n#### 2\n\nQuestion: 2 + 2?\nAnswer:", "hashes"),
        ("End with:\n#### <number>", "hashes"),
        ("End with a line `Answer: N`.\n2 + 2?\nAnswer:", "answer_line"),
        ("Close with\nFinal answer: <number>", "answer_line"),
        ("The last line is Answer: \\boxed{N}, after ####", "boxed"),
        ("Use <answer></answer> and \\boxed{}.", "boxed"),
        ([{"role": "system", "content": HASHES}, {"role": "user", "content": "2 + 2?"}], "hashes"),
        ("Suppose that the answer is even.", None),
    ],
)
def test_the_form_that_a_prompt_asks_for(prompt, form):
    assert asked_form(prompt) == form


@pytest.mark.parametrize(
    ("response", "want"),
    [
        ("48 + 24 = 72\n#### 72", 1),
        ("So 72. ####72<|im_end|>", 1),
        ("####\n72\nDone.", 1),
        ("#### 72 ####", 1),
        ("**#### $72.00**", 1),
        ("#### 72 clips in April and May.", 1),
        ("#### Final Answer: **72**", 1),
        ("#### Final Answer\n\\[\n\\boxed{72}\n\\]", 1),
        ("#### Step 1\nAdd.\n#### 2. Conclude\nShe sold \\boxed{72} clips.", 1),
        ("\\boxed{72}\n#### Explanation\nAdd 48 and 24.", 1),
        ("She sold \\boxed{72}.", 1),
        ("April gives \\boxed{48}.\n#### 72", 1),
        ("\\boxed{72}\n#### 71", 0),
        ("#### 72\n#### 71", 0),
        ("#### 71 or 72", 0),
        ("#### 72 thousand", 0),
        ("#### -72", 0),
        ("She sold 72 clips.\n####", 0),
        ("<think>#### 72</think> I give up.", 0),
    ],
)
def test_an_answer_after_hashes_is_read(response, want):
    assert score(response, "72", HASHES) == want
    assert score(response, "72", context=RewardContext(prompt=HASHES)) == want


def test_an_answer_in_each_other_form_is_read():
    assert score("Sum.\n**Answer:** $\\frac{1}{2}$.", "0.5", LINE) == score("ANSWER: 2**3", "8", LINE) == 1
    assert score("Answer: 3\nNo, wait.\nAnswer: 4", "3", LINE) == score("Sum.\nAnswer: 3", "3") == 0
    assert score("Sum.\n#### 3", "3", "Use \\boxed{}.") == score("So <answer>3</answer>", "3", "Use \\boxed{}.") == 0
    assert score("So <answer> 3 </answer>", "3", PROMPTS[4]) == score("So the answer is $3$.", "3", PROMPTS[5]) == 1
    assert score("Well.\nAnswer: Oslo", "Oslo", LINE, name="exact_match") == 1
    assert score("It is \\boxed{\\text{Oslo}}.", "Oslo", "Use \\boxed{}.", name="f1") == 1


def test_a_named_form_is_the_only_one():
    both = "So \\boxed{1}.\nAnswer: 2\n#### 3"
    for form, gold in (("boxed", "1"), ("answer_line", "2"), ("hashes", "3")):
        assert score(both, gold, HASHES, answer_form=form) == 1
    assert score("So \\boxed{3}.", "3", answer_form="hashes") == 0
    with pytest.raises(UserError, match="rise reads only boxes"):
        score("", "1", name="rise", answer_form="hashes")


def test_boxes_that_or_joins_are_one_answer():
    assert score("$\\boxed{8}$ or $\\boxed{7}$", "7") == score("\\boxed{8} \\text{ or } \\boxed{7}", "7") == 0
    assert score("\\boxed{0.5} or \\boxed{1/2}", "0.5") == score("\\boxed{1} or \\boxed{2}", "2,1") == 1
    assert score("\\boxed{8} or rather \\boxed{7}", "7") == 1


def test_verls_gsm8k_needs_no_setting(sample_data):
    for row in pq.read_table(sample_data / "verl_gsm8k_train.parquet").to_pylist():
        gold, solution = row["reward_model"]["ground_truth"], row["extra_info"]["answer"]
        steps = solution.rpartition("####")[0]
        responses = solution, f"{steps}\\boxed{{{gold}}}", f"{steps}#### {int(gold) + 1}", steps
        assert [score(response, gold, row["prompt"]) for response in responses] == [1, 1, 0, 0]


@pytest.mark.parametrize("name", ["math", "math_lenient", "choice", "exact_match", "f1"])
def test_only_what_follows_the_reasoning_is_the_answer(name):
    answer = "<answer>\\boxed{B}</answer>"

    def scored(response, reasoning):
        return score(response, "B", "Use \\boxed{}.", RewardContext(reasoning=reasoning), name=name)

    usual, opened, own = ReasoningMarkers(), ReasoningMarkers(is_opened_by_prompt=True), ReasoningMarkers("[T]", "[/T]")
    assert scored(f"<think>\\boxed{{C}}</think>{answer}", usual) == scored(f"So</think>{answer}", opened) == 1
    assert scored(f"<think>{answer}", usual) == scored(f"<think>{answer}</think>", usual) == 0
    assert scored(answer, opened) == scored(f"[T]{answer}", own) == scored(f"</think>{answer}<think>", usual) == 0
    assert scored(f"<think>{answer}", None) == scored(f"<think>{answer}", own) == 1


def test_rise_keeps_its_published_rule():
    assert score("<think>\\boxed{7}, but", "7", name="rise") == score("\\boxed{50\\%}", "0.5", name="rise") == 1
    assert score("Sum.\n#### 7", "7", HASHES, name="rise") == -1
    assert score("\\boxed{1.60001e-19}", "1.6e-19", name="rise") == 1
    assert score("\\boxed{1.7e-19}", "1.6e-19", name="rise") == -0.5


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [("It is about 3e8 here.", "300000000", "8"), ("It fell by 25\\%.", "0.25", "2.5"), ("So it is $2m$.", "2m", "2")],
)
def test_what_math_lenient_finds_is_compared_by_the_same_rules(response, right, wrong):
    assert [score(response, gold, name="math_lenient") for gold in (right, wrong)] == [1, 0]


def test_what_is_not_understood_is_flagged(monkeypatch):
    assert result("I give up.", "1") == {"score": 0, "no_answer": 1}
    assert result("\\boxed{1 +}", "1") == {"score": 0, "unparsed_answer": 1}
    assert result("\\boxed{a\\parallel b}", "a \\parallel b") == {"score": 1, "unparsed_gold": 1}
    assert result("\\boxed{2}", "a \\parallel b") == result("\\boxed{2}", None) == {"score": 0, "unparsed_gold": 1}
    reward = load_built_in(RewardConfig())
    monkeypatch.setattr(symbolic, "same_formula", lambda *_: 1 / 0)
    assert reward(Problem("", "y", ""), "\\boxed{x}", RewardContext()) == {"score": 0, "comparison_error": 1}


def test_gold_answers_that_are_ambiguous_or_unusable():
    assert all(map(is_ambiguous, ["4,5", "$-12,50$", "0,125", "1.234,5", ["7", "4,5"]]))
    assert not any(map(is_ambiguous, ["4, 5", "4,500", "1,2,3", "(4,5)", "4.5", "4{,}5", None]))
    with pytest.raises(ValueError, match=r"dotted data\.answer_key"):
        score("\\boxed{1}", {"result": "1"})


@pytest.mark.parametrize("name", ["math", "math_lenient", "choice", "exact_match", "f1"])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_rows_own_answer_is_right_in_the_form_that_its_prompt_asks_for(name, prompt):
    config, problem = RewardConfig(name=name), Problem(prompt, ["Venus"], "", PLANETS)
    context = RewardContext(reasoning=ReasoningMarkers(is_opened_by_prompt=True))
    response = gold_response(config, problem, context)
    assert score(response, problem.answer, prompt, context, PLANETS, name=name) == 1
    assert extract_answer(config, problem, response, context) == ("B" if name == "choice" else "Venus")


@pytest.mark.parametrize("settings", [{"answer_form": "boxed"}, {"name": "rise"}])
def test_a_rows_own_answer_is_wrong_where_the_reward_reads_another_form(settings):
    response = gold_response(RewardConfig(**settings), Problem(HASHES, "72", ""), RewardContext())
    assert score(response, "72", HASHES, **settings) <= 0


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("-5", "\u22125", "5"),
        ("3.14", "3.14.", "314"),
        ("1,000", "1000", "1.000"),
        ("1/2", "(1/2)", "12"),
        (27.0, "27", "270"),
        ("COVID-19", "covid19", "covid"),
        ("1990\u20131991", "1990-1991", "19901991"),
        ({"text": ["Oslo"], "answer_start": [7]}, "oslo", "7"),
    ],
)
def test_short_answers_keep_numbers_whole(gold, right, wrong):
    for name in ("exact_match", "f1"):
        assert (score(right, gold, name=name), score(wrong, gold, name=name)) == (1, 0)


@pytest.mark.parametrize(
    "response",
    [
        "B", "b", "(B)", "B.", "B)", "[B]", "**B**", "Option B", "Venus", "venus.", "B. Venus", "(b) Venus",
        "B - Venus", "B (Venus)", "Not A.\nAnswer: B", "The correct answer is (B).", "The answer is **B. Venus**.",
        "The answer is B because it is hot.", "The answer is B. Option A is too cold.", "The answer is:\n\nB",
        "So \\boxed{\\text{(B)}}", "\\boxed{\\textbf{B) } Venus}", "<answer>B</answer>", '{"answer": "B"}',
        "B. Venus\n\nIt is hotter than A, Mars.", "The answer is B.\nThe other option is wrong.",
        "Answer: B<|im_end|>",
    ],
)  # fmt: skip
def test_a_choice_in_its_usual_spellings(response):
    assert [score(response, gold, extra_info=PLANETS, name="choice") for gold in "ABCD"] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    "response",
    [
        "A or B", "B or A", "B, C", "B/C", "BC", "(B) and (C)", "B (or C)", "Answer: B, or maybe D", "Venus or Mars",
        "B. Mars", "B or Mars", "B or c", "\\boxed{A} or \\boxed{B}", "A. Mars\nB. Venus\nC. A gas giant", "Not B",
        "The answer is B. Or C.", "A planet is hot.", "Answer: I do not know", "B is wrong", "",
    ],
)  # fmt: skip
def test_a_hedge_picks_no_choice(response):
    assert not any(score(response, gold, extra_info=PLANETS, name="choice") for gold in "ABCD")


@pytest.mark.parametrize(
    ("gold", "extra_info", "settings"),
    [
        ("(b)", None, {}),
        ("Venus", PLANETS, {}),
        ("1", PLANETS, {}),
        ("2", PLANETS, {"choice_gold": "index_from_1"}),
        ("1", None, {"choice_gold": "index_from_0"}),
        ("2", {"choices": {"text": ["x", "y"], "label": ["1", "2"]}}, {}),
        ("y", {"options": {"A": "x", "B": "y", "C": None}}, {}),
        ("y", {"Options": ["A) x", "B) y"]}, {}),
        ("y", {"A": "x", "B": "y"}, {}),
        ("12", {"choices": [8, 12]}, {}),
        ("1", {"choices": ["1", "4"]}, {"raw_answer": 1}),
        ("0", {"choices": ["1", "0"]}, {"choice_gold": "text"}),
        ("A", {"choices": ["O", "A"]}, {"choice_gold": "text"}),
    ],
)
def test_a_gold_choice_as_a_letter_an_index_or_a_text(gold, extra_info, settings):
    assert [score(letter, gold, extra_info=extra_info, name="choice", **settings) for letter in "AB"] == [0, 1]


@pytest.mark.parametrize(
    ("gold", "extra_info", "message"),
    [
        ("1", None, "from 0 or from 1"),
        ("4", PLANETS, "index_from_1"),
        ("E", PLANETS, "none of the 4 options"),
        ("Pluto", PLANETS, "none of the 4 options"),
        ("1", {"choices": ["1", "4"]}, "index of option B and the text of option A"),
    ],
)
def test_an_unclear_gold_choice_is_an_error(gold, extra_info, message):
    with pytest.raises(ValueError, match=message):
        score("A", gold, extra_info=extra_info, name="choice")


def test_only_the_mathematical_rewards_import_sympy():
    code = (
        "import sys; from megarl.config.schema import RewardConfig; from megarl.rewards.built_in import load_built_in\n"
        "[load_built_in(RewardConfig(name=name)) for name in ('choice', 'f1')]; sys.exit('sympy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_agreement_with_published_labels_of_unboxed_and_reasoning_responses(sample_data):
    gsm8k = [
        (score(model["solution"], row["ground_truth"].rpartition("A: ")[2], name="math_lenient"), model["is_correct"])
        for row in read_jsonl(sample_data / "responses_gsm8k.jsonl")
        for model in row.values()
        if isinstance(model, dict)
    ]
    areal = [
        (score(response, row["solutions"], row["prompt"]), reward > 0)
        for row in read_jsonl(sample_data / "responses_areal.jsonl")
        for response, reward in zip(row["generateds"], row["rewards"], strict=True)
    ]
    assert [sum(ours == label for ours, label in pairs) for pairs in (gsm8k, areal)] == [800, 96]


def test_exact_match_and_f1_ignore_case_articles_and_punctuation():
    assert final_answer("<answer>a</answer> <answer> b </answer> <answer>c") == "b" and final_answer(" d ") == "d"
    assert (
        built_in_reward("exact_match", "<answer>The  Nile.</answer>", ["Amazon", "nile"])
        == built_in_reward("exact_match", "A", "a")
        == 1
    )
    assert (
        built_in_reward("exact_match", "Nile river", "Nile")
        == built_in_reward("exact_match", "", "The")
        == built_in_reward("f1", "", "Nile")
        == 0
    )
    assert built_in_reward("f1", "the long Nile river", ["Nile river delta mouth", "x"]) == pytest.approx(4 / 7)


def test_the_config_accepts_exactly_the_rewards_in_the_table():
    assert set(get_args(get_type_hints(RewardConfig)["name"])) == set(_REWARDS)
