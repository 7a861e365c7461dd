"""The mathematical rewards against reference cases and published labels."""

import json
from pathlib import Path

import pytest

from tests.support.commands import megarl
from tests.support.rewards import built_in_reward
from tests.support.tiny import read_jsonl, write_jsonl

CASES = json.loads((Path(__file__).parents[1] / "reference/reward_cases.json").read_text())["cases"]


@pytest.mark.parametrize("case", [c for c in CASES if c["function"] == "acpo_math"], ids=lambda case: case["id"])
def test_the_math_reward_matches_acpos_reference_cases(case):
    assert built_in_reward("math", case["response"], case["ground_truth"]) == case["expected_reward"]


@pytest.mark.parametrize(
    ("response", "truth", "strict", "lenient"),
    [
        ("So she has 1,200 left.", "1200", 0, 1),
        ("Not 1200, but \\boxed{7}", "1200", 0, 0),
        ("\\boxed{\\{1, 2\\}}", "\\{2,1\\}", 1, 1),
        ("\\boxed{}", "0", 0, 0),
        ("\\boxed{3}", ["2", "3"], 1, 1),
        ("\\boxed{Yes}", "Yes", 1, 1),
        ("", "0", 0, 0),
    ],
)
def test_only_math_lenient_searches_a_response_without_a_box(response, truth, strict, lenient):
    assert (built_in_reward("math", response, truth), built_in_reward("math_lenient", response, truth)) == (
        strict,
        lenient,
    )


@pytest.mark.parametrize(
    "case", [c for c in CASES if c["function"] in ("rise_generation", "rise_verification")], ids=lambda case: case["id"]
)
def test_the_rise_reward_matches_its_reference_cases(case):
    assert built_in_reward("rise", case["response"], case["ground_truth"]) == case["expected_reward"]


@pytest.mark.parametrize("name", ["math", "math_lenient", "rise"])
def test_a_response_is_never_run_as_code(name, tmp_path):
    code = f"__import__('os').mkdir('{tmp_path}/ran')"
    responses = (code, f"\\boxed{{{code}}}", f"\\boxed{{\\text{{{code}}}}}")
    assert all(built_in_reward(name, response, "1") <= 0 for response in responses)
    assert not list(tmp_path.iterdir())


def grade(path, *overrides):
    return [json.loads(line) for line in megarl("grade", path, *overrides, "--json").splitlines()]


def test_grading_costs_a_hanging_response_one_time_limit(tmp_path):
    responses = ["\\boxed{4/2}", "\\boxed{9^{9^{9^{9}}}+x}", "\\boxed{3}", "2"]
    path = write_jsonl(tmp_path / "r.jsonl", [{"response": response, "answer": 2} for response in responses])
    assert grade(path, "reward.name=rise", "reward.workers=1", "reward.timeout_seconds=5") == [
        {"correct": True, "reward": 1},
        {"correct": False, "reward": -0.5, "status": "timeout"},
        {"correct": False, "reward": -0.5},
        {"correct": False, "reward": -1},
    ]


def test_the_grader_agrees_with_published_labels(sample_data, tmp_path):
    cases = [
        {"response": response, "answer": record["gt"], "label": label}
        for record in read_jsonl(sample_data / "responses_math_qwen.jsonl")
        for response, label in zip(record["response"], record["score"], strict=True)
    ]
    graded = grade(write_jsonl(tmp_path / "r.jsonl", cases))
    differ = [
        (c["answer"], c["response"][-80:], c["label"])
        for c, g in zip(cases, graded, strict=True)
        if g["correct"] != c["label"]
    ]
    assert differ == []
