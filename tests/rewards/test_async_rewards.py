"""Reward functions that are asynchronous, or that start processes of their own."""

import asyncio

import pytest

from megarl.config.schema import RewardConfig
from megarl.core.records import Score
from megarl.rewards.scorer import open_scorer
from tests.support.commands import megarl, write_live_config
from tests.support.rewards import PROBLEM, score_all
from tests.support.tiny import read_jsonl

RIGHT, WRONG, TIMEOUT = Score(1, correct=True), Score(0), Score(0, status="timeout")


def test_async_rewards_overlap_up_to_the_limit_on_one_loop(write):
    path = write("""
        import asyncio

        loop, barrier, running = asyncio.get_event_loop(), asyncio.Barrier(4), set()

        async def judge(solution_str):
            assert asyncio.get_running_loop() is loop
            running.add(solution_str)
            await barrier.wait()
            await asyncio.sleep(0.05)  # Time for a fifth to arrive.
            beside = len(running)
            await barrier.wait()
            running.remove(solution_str)
            return {"score": int(solution_str), "beside": beside}

        def reward_func(**keywords):  # As a decorator would hide it.
            return judge(keywords["solution_str"])
    """)
    scores = score_all(path, map(str, range(12)), concurrency=4)
    assert [(score.reward, score.extras["beside"]) for score in scores] == [(number, 4) for number in range(12)]


def test_a_plain_function_may_run_a_loop_of_its_own_beside_an_async_one(write):
    path = write("""
        import asyncio, functools

        async def slow(solution_str):
            await asyncio.sleep(0.01)
            return 2

        @functools.wraps(slow)
        def reward_func(solution_str):
            return slow(solution_str) if solution_str == "async" else -asyncio.run(slow(solution_str))
    """)
    assert [score.reward for score in score_all(path, ["async", "plain"] * 3)] == [2, -2] * 3


TROUBLED_REWARD = """
    import asyncio, os, sys, time

    lock = asyncio.Lock()

    async def leave():
        sys.exit(3)

    async def reward_func(solution_str, ground_truth):
        await asyncio.sleep(0.05)
        if solution_str == "raise":
            raise asyncio.CancelledError
        if solution_str == "exit":
            os._exit(0)
        if solution_str == "exit in a task":
            await asyncio.create_task(leave())
        time.sleep(600 * (solution_str == "block"))
        async with lock:
            await asyncio.sleep(600 * (solution_str == "hold the lock"))
        return float(solution_str == ground_truth)
"""


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("raise", Score(None, status="error", error="CancelledError: ")),
        ("exit", Score(None, status="error", error="the reward process died with status 0")),
        ("block", TIMEOUT),
        pytest.param("hold the lock", TIMEOUT, marks=pytest.mark.full),
        pytest.param(
            "exit in a task",
            Score(None, status="error", error="the reward process died with status 1"),
            marks=pytest.mark.full,
        ),
    ],
)
def test_trouble_in_one_async_reward_changes_no_other_score(response, expected, write):
    scores = score_all(write(TROUBLED_REWARD), ["4", response, "5", "4", "5"], concurrency=3, timeout_seconds=2)
    assert scores == [RIGHT, expected, WRONG, RIGHT, WRONG]


def test_closing_the_pool_cancels_what_is_under_way(write):
    async def run():
        config = RewardConfig(path=write(TROUBLED_REWARD), workers=1, concurrency=2, timeout_seconds=600)
        async with open_scorer(config) as pool:
            assert await pool.score(PROBLEM, "4") == RIGHT
            scoring = [asyncio.ensure_future(pool.score(PROBLEM, "hold the lock")) for _ in range(3)]
            await asyncio.sleep(0.1)
            assert pool.is_busy()
        await asyncio.wait(scoring)
        return [task.cancelled() for task in scoring], pool.is_busy()

    assert asyncio.run(run()) == ([True] * 3, False)


CHILDREN_REWARD = """
    import asyncio, multiprocessing, subprocess
    from concurrent.futures import ProcessPoolExecutor

    def double(number):
        return 2 * number

    async def in_a_subprocess():
        child = await asyncio.create_subprocess_exec("echo", "42", stdout=subprocess.PIPE)
        return float((await child.communicate())[0])

    def reward_func(solution_str):
        if solution_str == "async":
            return in_a_subprocess()
        if solution_str == "subprocess":
            return float(subprocess.check_output(["echo", "42"]))
        kind, method = solution_str.split()
        if kind == "pool":
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.apply(double, [21])
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as executor:
            return executor.submit(double, 21).result()
"""


@pytest.mark.parametrize("name", ["my-reward.py", "reward.v2.py", pytest.param("time.py", marks=pytest.mark.full)])
def test_a_reward_may_run_its_own_functions_in_child_processes(name, write):
    ways = ["subprocess", "async", "pool fork", "pool spawn", "executor fork", "executor spawn", "pool forkserver"]
    assert score_all(write(CHILDREN_REWARD, name), ways) == [Score(42, correct=True)] * len(ways)


@pytest.mark.full
def test_a_run_trains_on_an_async_trl_reward(tiny, tmp_path):
    source = """
async def reward_func(prompts, completions, completion_ids, answer, log_metric, **columns):
    log_metric("is_templated", prompts[0].startswith("Q: ") and isinstance(completions[0], str))
    return [answer[0] + len(ids) / 10 for ids in completion_ids]
"""
    megarl("train", write_live_config(tmp_path, tiny(), source), "run.steps=1", "data.template=Q: {prompt}")
    rows = read_jsonl(tmp_path / "run/rollouts/step-000001.jsonl")
    assert [row["reward"] % 8 for row in rows] == pytest.approx([len(row["output_ids"]) / 10 for row in rows], abs=1e-4)
    (metrics,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert (len(rows), metrics["reward/errors"], metrics["reward/extra/is_templated"]) == (12, 0, 1)
