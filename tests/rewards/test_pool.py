"""The reward pool isolates responses that hang, crash or raise, and refuses files that cannot work."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from megarl.config.schema import RewardConfig
from megarl.core.errors import UserError
from megarl.core.records import Problem, Score
from megarl.rewards.scorer import open_scorer
from tests.support.rewards import built_in_reward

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


def test_a_right_answer_scores_one_from_a_worker_thread():
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(score_all, RewardConfig(workers=1), ["\\boxed{\\sqrt{8}}", "\\boxed{3}"], "2\\sqrt2")
        assert scores.result() == [Score(1.0, correct=True), Score(0.0)]
        assert thread.submit(built_in_reward, "math", "\\boxed{0.5}", "\\frac12").result() == 1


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
