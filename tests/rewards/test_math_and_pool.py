"""The maths reward, and the pool that runs any reward."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from megarl.config.schema import Config, RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Episode, Group, Problem, Row, Score
from megarl.rewards.math_answers import math_lenient_reward, math_reward, rise_reward
from megarl.rewards.scorer import open_scorer
from megarl.rewards.shaping import with_length_penalty
from tests.support.commands import megarl
from tests.support.tiny import read_jsonl, write_jsonl

CASES = json.loads((Path(__file__).parents[1] / "reference/reward_cases.json").read_text())["cases"]

MOODY_REWARD = """
import os, signal
from sibling import BONUS

def reward_func(data_source, solution_str, ground_truth, extra_info, scale=1):
    signal.alarm(0), signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Only a main thread may.
    if solution_str == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while True:
            pass
    if solution_str == "die":
        os._exit(3)
    if solution_str == "dict":
        return {"score": 0.25, "correct": True, "style": 2, "note": "text"}
    return float(solution_str) * scale + BONUS + extra_info["add"]
"""


def score_all(config, responses, answer="1"):
    async def run():
        problem = Problem("q", answer, "s", {"add": 10})
        async with open_scorer(config) as pool:
            return await asyncio.gather(*(pool.score(problem, response) for response in responses))

    return asyncio.run(run())


@pytest.fixture
def moody(tmp_path):
    (tmp_path / "sibling.py").write_text("BONUS = 100")
    (tmp_path / "moody.py").write_text(MOODY_REWARD)
    return str(tmp_path / "moody.py")


@pytest.mark.parametrize("case", [c for c in CASES if c["function"] == "acpo_math"], ids=lambda case: case["id"])
def test_the_math_reward_matches_acpos_reference_cases(case):
    assert math_reward(case["response"], case["ground_truth"]) == case["expected_reward"]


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
def test_strict_and_lenient(response, truth, strict, lenient):
    assert (math_reward(response, truth), math_lenient_reward(response, truth)) == (strict, lenient)


def test_a_right_answer_scores_one_from_a_worker_thread():
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(score_all, RewardConfig(workers=1), ["\\boxed{\\sqrt{8}}", "\\boxed{3}"], "2\\sqrt2")
        assert scores.result() == [Score(1.0, correct=True), Score(0.0)]
        assert thread.submit(math_reward, "\\boxed{0.5}", "\\frac12").result() == 1


def test_more_stuck_jobs_than_workers_all_time_out_and_the_next_is_graded(moody):
    config = RewardConfig(path=moody, workers=2, timeout_seconds=0.5, timeout_reward=-1)
    before = set(psutil.Process().children())
    assert score_all(config, ["hang"] * 3 + ["1"]) == [Score(-1, status="timeout")] * 3 + [Score(111, correct=True)]
    assert set(psutil.Process().children()) <= before


def test_errors_fail_only_their_own_episode(moody):
    config = RewardConfig(path=moody, workers=1, kwargs={"scale": 2}, correct_at=113)
    scores = score_all(config, ["words", "die", "nan", "dict", "1"])
    assert [score.reward for score in scores] == [None, None, None, 0.25, 112]
    assert [score.correct for score in scores[3:]] == [True, False]
    assert scores[3].extras == {"style": 2}
    assert "ValueError" in scores[0].error and "status 3" in scores[1].error and "nan" in scores[2].error


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def reward_func(:", "SyntaxError"),
        ("import no_such_module", "no_such_module"),
        ("import os; os._exit(1)", "ends the process"),
        ("def reward_func(text): ...", "must take the keywords data_source, solution_str"),
    ],
)
def test_a_reward_file_that_cannot_work_is_refused(source, message, tmp_path):
    (tmp_path / "bad.py").write_text(source)
    with pytest.raises(UserError, match=message):
        score_all(RewardConfig(path=str(tmp_path / "bad.py"), workers=1), [])


@pytest.mark.parametrize(
    "case", [c for c in CASES if c["function"] in ("rise_generation", "rise_verification")], ids=lambda case: case["id"]
)
def test_the_rise_reward_matches_its_reference_cases(case):
    assert rise_reward(case["response"], case["ground_truth"]) == case["expected_reward"]


@pytest.mark.parametrize(
    "source",
    [
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None): return 3",
        "import ray\n@ray.remote\ndef reward_func(data_source, solution_str, ground_truth, extra_info): return 3",
    ],
    ids=["verl", "remote"],
)
def test_other_trainers_reward_files_load_unchanged(source, tmp_path):
    (tmp_path / "theirs.py").write_text(source)
    assert score_all(RewardConfig(path=str(tmp_path / "theirs.py"), workers=1), [""]) == [Score(3, correct=True)]


@pytest.mark.parametrize("reward", [math_reward, math_lenient_reward, rise_reward])
def test_a_response_is_never_run_as_code(reward, tmp_path):
    code = f"__import__('os').mkdir('{tmp_path}/ran')"
    assert all(reward(text, "1") <= 0 for text in (code, f"\\boxed{{{code}}}", f"\\boxed{{\\text{{{code}}}}}"))
    assert not list(tmp_path.iterdir())


def test_overlong_shaping():
    config = Config()
    config.rollout.max_new_tokens, config.reward.overlong_buffer = 10, 4
    group = Group([Episode([Row([0], [0] * length)], Score(1.0)) for length in (3, 6, 7, 10)], None)
    assert [episode.score.reward for episode in with_length_penalty(group, config).episodes] == [1, 1, 0.75, 0]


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
