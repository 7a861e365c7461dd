"""What an outage does to an episode, a group, an evaluation and a run."""

import asyncio
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from megarl import Environment, Episode, Row, Score, ServiceError, Task, ToolError, UserError
from megarl.config.schema import Config
from megarl.core.errors import RunError, ServerLost
from megarl.core.records import Notice, Problem, Sampling
from megarl.core.web.client import Busy
from megarl.envs.failures import groups_or_failure
from megarl.rollout.sources.interface import Evaluation
from megarl.rollout.sources.replay import Replay
from tests.support.commands import megarl, write_live_config
from tests.support.equality import replay_config
from tests.support.ranks import replay
from tests.support.tiny import read_jsonl, write_jsonl

PROBLEM = Problem("?", "4", "s")


def episode(reward, length=1, truncated=False, status="ok"):
    return Episode([Row(np.zeros(1, int), np.zeros(length, int), truncated=truncated)], Score(reward, status=status))


def run_task(environment_class):
    task = Task(PROBLEM, np.zeros(1), 0, 3, Sampling(1), 0)
    environment = environment_class(Config(), None, None, 10)
    sampler = SimpleNamespace(prefill=lambda ids: asyncio.sleep(0))
    (group,) = asyncio.run(groups_or_failure(environment.run(task, sampler), task))
    return group


OUTAGES = [ServiceError("down"), Busy("down"), ToolError("down"), ExceptionGroup("tasks", [ServiceError("down")])]


@pytest.mark.parametrize("error", OUTAGES, ids=lambda error: type(error).__name__)
def test_an_outage_in_play_fails_its_episode_and_one_in_run_fails_its_group(error):
    class FailsOnce(Environment):
        has_failed = False

        async def play(self, task, sampler, seed):
            if not self.has_failed:
                self.has_failed = True
                raise error
            return episode(1)

    class FailsWhole(Environment):
        async def run(self, task, sampler):
            raise error

    failed = Score(None, status="error", error="down")
    assert [episode.score for episode in run_task(FailsOnce).episodes] == [failed, Score(1), Score(1)]
    assert [episode.score for episode in run_task(FailsWhole).episodes] == [failed] * 3


@pytest.mark.parametrize("error", [KeyError("bug"), ServerLost("gone"), UserError("setting")])
def test_other_errors_still_end_the_rollout(error):
    class Faulty(Environment):
        async def play(self, task, sampler, seed):
            raise error

    with pytest.raises(type(error)):
        run_task(Faulty)


def evaluate_with(evaluations, stop):
    Replay.evaluate = lambda self, step: evaluations[step]


def test_an_evaluation_in_which_all_fails_saves_stops_and_is_repeated(tiny, tmp_path):
    config = replay_config(tmp_path, tiny())
    config.data.eval, config.eval.every = str(write_jsonl(tmp_path / "e.jsonl", [{"prompt": "?", "answer": 1}])), 1
    partly, wholly = (
        Evaluation({"eval/accuracy": 1}, "slow", True),
        Evaluation({"eval/accuracy": math.nan}, "down", False),
    )
    with pytest.raises(RunError, match="Every held-out episode failed at step 1: down"):
        replay(config, inject=partial(evaluate_with, {0: partly, 1: wholly}))
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000001"]
    events = replay(config, inject=partial(evaluate_with, {1: partly, 2: partly}))
    assert events.count(Notice("held-out episodes failed: slow", warning=True)) == 2
    assert [line["eval/accuracy"] for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [1, 1, 1]


# While the file `down` exists, every evaluation but the first fails whole. One problem always does.
OUTAGE_IN_EVALUATION = """
from pathlib import Path
from megarl import Environment, ServiceError

class Flaky(Environment):
    has_trained = False

    async def play(self, task, sampler, seed):
        self.has_trained |= task.is_training
        if not task.is_training and self.has_trained and Path(__file__).with_name("down").exists():
            raise ServiceError("the sandbox is down \\x1b[2J")
        return await super().play(task, sampler, seed)

    async def run(self, task, sampler):
        if task.index == 0:
            raise ServiceError("no sandbox for this problem")
        return await super().run(task, sampler)
"""


@pytest.mark.full
def test_outages_in_a_live_run_and_its_evaluations(tiny, tmp_path):
    conf, run = write_live_config(tmp_path, tiny()), tmp_path / "run"
    (tmp_path / "env.py").write_text(OUTAGE_IN_EVALUATION)
    (tmp_path / "down").touch()
    settings = [f"rollout.environment={tmp_path}/env.py:Flaky", f"data.eval={tmp_path}/train.jsonl", "eval.every=1"]
    output = megarl("train", conf, *settings, "run.steps=2", status=1)
    assert "warning: held-out episodes failed: no sandbox for this problem" in output
    assert "error: Every held-out episode failed at step 1: the sandbox is down \\x1b[2J" in output
    before, trained = read_jsonl(run / "metrics.jsonl")
    assert before["eval/errors"] == 1 and trained["reward/errors"] == 4 and "eval/accuracy" not in trained
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-000001"]
    (tmp_path / "down").unlink()
    assert "resuming from" in megarl("train", conf, *settings, "run.steps=2")
    assert [line["eval/errors"] for line in read_jsonl(run / "metrics.jsonl")] == [1, 1, 1]
