"""Reward processes that are killed, and the processes that rewards start."""

import asyncio
import itertools
import os
import signal
import time

import psutil
import pytest

from megarl.config.schema import RewardConfig
from megarl.core.records import Problem, Score
from megarl.core.system.stop import STOP_SIGNALS
from megarl.rewards.scorer import open_scorer
from tests.support.commands import NOISY_REWARD, Command, write_live_config
from tests.support.tiny import read_jsonl, write_jsonl

# Each process that it starts is out of reach of one of the usual ways to end a process's children.
STARTING_REWARD = """
import multiprocessing, os, subprocess, time
from pathlib import Path

def note(kind, pid):
    Path(__file__).with_name(f"{pid}.{kind}").touch()

def answer(queue):
    queue.put(7)
    time.sleep(600)

def start_children():
    note("child", subprocess.Popen(["sleep", "600"]).pid)
    note("child", subprocess.Popen(["/bin/sleep", "600"], start_new_session=True, env={}).pid)
    note("child", int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True)))
    child = multiprocessing.Process(target=answer, args=(queue := multiprocessing.Queue(),))
    child.start()
    note("child", child.pid)
    return queue.get()

def terminate_children():
    forked, executed = multiprocessing.Process(target=time.sleep, args=(600,)), subprocess.Popen(["sleep", "600"])
    forked.start(), forked.terminate(), forked.join(), executed.terminate()
    return forked.exitcode + executed.wait()

def reward_func(data_source, solution_str, ground_truth, extra_info):
    if "terminate" in solution_str:
        return terminate_children()
    reward = start_children() if "start" in solution_str else 1
    note("worker", os.getpid())
    if "exit" in solution_str:
        os._exit(0)
    time.sleep(600 * ("hang" in solution_str))
    return reward
"""
PROBLEM = Problem("q", "1", "s")


def noted(folder, kind):
    return [int(path.stem) for path in folder.glob(f"*.{kind}")]


def alive(pids):
    return [p.pid for p in psutil.process_iter(["status"]) if p.pid in pids and p.info["status"] != "zombie"]


async def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition was never met"
        await asyncio.sleep(0.01)


@pytest.fixture
def with_pool(tmp_path):
    (tmp_path / "reward.py").write_text(STARTING_REWARD)

    def run(scenario, **settings):
        async def main():
            config = RewardConfig(path=str(tmp_path / "reward.py"), **{"workers": 1, "timeout_seconds": 60} | settings)
            async with open_scorer(config) as pool:
                await scenario(lambda response: pool.score(PROBLEM, response))

        asyncio.run(main())
        assert not alive(noted(tmp_path, "child") + noted(tmp_path, "worker"))

    return run


def test_processes_that_are_killed_while_idle_cost_no_episode(with_pool, tmp_path):
    async def scenario(score):
        for _ in range(3):
            assert await asyncio.gather(*map(score, "abcdef")) == [Score(1, correct=True)] * 6
            for pid in (workers := alive(noted(tmp_path, "worker"))):
                os.kill(pid, signal.SIGKILL)
            await until(lambda: not alive(workers))

    with_pool(scenario, workers=2)
    assert len(noted(tmp_path, "worker")) >= 3


@pytest.mark.parametrize("generations_up", [0, 1], ids=["worker", "supervisor"])
def test_one_that_is_killed_while_busy_fails_one_episode_and_leaves_nothing(generations_up, with_pool, tmp_path):
    async def scenario(score):
        busy, waiting = (asyncio.ensure_future(score(response)) for response in ("start, hang", "next"))
        await until(lambda: noted(tmp_path, "worker"))
        worker = psutil.Process(*noted(tmp_path, "worker"))
        [worker, *worker.parents()][generations_up].kill()
        assert await busy == Score(None, status="error", error="the reward process died of signal 9")
        assert not alive(noted(tmp_path, "child"))
        assert await waiting == Score(1, correct=True)

    with_pool(scenario)


@pytest.mark.parametrize(
    ("response", "expected", "children_left"),
    [
        ("start, hang", Score(0, status="timeout"), 0),
        ("start, exit", Score(None, status="error", error="the reward process died with status 0"), 0),
        ("start", Score(7, correct=True), 4),  # Such as a server for later calls. They end when the pool closes.
    ],
)
def test_what_a_reward_starts_ends_with_its_process(response, expected, children_left, with_pool, tmp_path):
    async def scenario(score):
        assert await score(response) == expected
        assert (len(noted(tmp_path, "child")), len(alive(noted(tmp_path, "child")))) == (4, children_left)

    with_pool(scenario, timeout_seconds=3)


@pytest.mark.parametrize("inherited", [signal.SIG_DFL, signal.SIG_IGN], ids=["default", "ignored-as-in-a-ray-actor"])
def test_stop_signals_spare_a_reward_process_but_not_its_children(inherited, with_pool, tmp_path):
    async def scenario(score):
        await score("a")
        worker = psutil.Process(*noted(tmp_path, "worker"))
        for process, number in itertools.product([worker, *worker.parents()[:2]], STOP_SIGNALS):
            process.send_signal(number)
        assert await score("terminate") == Score(-2 * signal.SIGTERM)
        await score("a")
        assert noted(tmp_path, "worker") == [worker.pid]

    before = {number: signal.signal(number, inherited) for number in STOP_SIGNALS}
    try:
        with_pool(scenario, timeout_seconds=20)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def test_a_blocked_event_loop_is_not_taken_for_a_slow_reward(with_pool):
    async def scenario(score):
        scoring = asyncio.ensure_future(score("long" * 10**6))  # More than the socket holds.
        for _ in range(5):
            await asyncio.sleep(0)
        time.sleep(2.5)
        assert await scoring == Score(1, correct=True)

    with_pool(scenario, timeout_seconds=2)


def test_a_reward_file_that_is_gone_when_a_process_is_replaced_fails_episodes_until_it_is_back(with_pool, tmp_path):
    async def scenario(score):
        (tmp_path / "reward.py").unlink()
        await score("exit")
        assert "reward.py does not exist" in (await score("a")).error
        (tmp_path / "reward.py").write_text(STARTING_REWARD)
        assert await score("a") == Score(1, correct=True)

    with_pool(scenario)


@pytest.mark.parametrize("with_children", [False, True], ids=["alone", "with-its-children-as-ray-does"])
def test_nothing_outlives_a_killed_megarl(with_children, tmp_path):
    (tmp_path / "reward.py").write_text(STARTING_REWARD)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"response": "start, hang", "answer": 1}])
    with Command("grade", rows, f"reward.path={tmp_path}/reward.py", "reward.timeout_seconds=600") as command:
        command.wait_until(lambda: noted(tmp_path, "worker"))
        process = psutil.Process(command.process.pid)
        for doomed in [*process.children() * with_children, process]:
            doomed.kill()
        command.finish(-signal.SIGKILL)
        assert len(noted(tmp_path, "child")) == 4 and not alive(noted(tmp_path, "child"))


@pytest.mark.full
def test_a_run_goes_on_after_its_reward_process_is_killed_and_leaves_nothing_behind(tiny, tmp_path):
    on_load = "\nstart_children()\nnote('worker', os.getpid())\n"
    conf, run = write_live_config(tmp_path, tiny(), STARTING_REWARD + on_load + NOISY_REWARD), tmp_path / "run"
    with Command("train", conf, "run.steps=6") as command:
        command.wait_until((run / "rollouts/step-000001.jsonl").exists)
        os.kill(*alive(noted(tmp_path, "worker")), signal.SIGKILL)
        command.finish(0)
    errors = [line["reward/errors"] for line in read_jsonl(run / "metrics.jsonl")]
    assert len(errors) == 6 and sum(errors) <= 1  # One, if the kill found it at work.
    assert len(noted(tmp_path, "worker")) == 3 and not alive(noted(tmp_path, "child"))
