"""From scores to what is trained: length penalties, dynamic sampling, extreme rewards and failed episodes."""

import asyncio
import io
import math
import statistics
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from megarl import Environment, Episode, Group, Row, Score, ServiceError, Task, ToolError, UserError
from megarl.algorithms.advantages.group_relative import group_advantages, row_advantages
from megarl.algorithms.methods import make_estimator
from megarl.checkpoint.model_folder import open_model
from megarl.config.schema import AlgorithmConfig, Config
from megarl.core.errors import RunError, ServerLost
from megarl.core.records import DataCursor, Notice, Problem, Sampling, StepDone
from megarl.core.web.client import Busy
from megarl.envs.failures import groups_or_failure
from megarl.rewards.shaping import with_length_penalty
from megarl.rollout.metrics import Outcome, evaluation_metrics, most_common_failure, training_metrics
from megarl.rollout.sources.interface import Evaluation
from megarl.rollout.sources.replay import Replay
from megarl.rollout.summaries import summarize_for_training
from megarl.tracking.charts import SECTIONS, draw
from megarl.tracking.terminal import Terminal
from tests.support.commands import NOISY_REWARD, megarl, write_live_config
from tests.support.equality import replay_config
from tests.support.ranks import replay
from tests.support.tiny import ragged_rows, read_jsonl, write_jsonl

PROBLEM = Problem("?", "4", "s")


def episode(reward, length=1, truncated=False, status="ok"):
    return Episode([Row(np.zeros(1, int), np.zeros(length, int), truncated=truncated)], Score(reward, status=status))


def cut_off(reward, length=1):
    return episode(reward, length, truncated=True)


def config_with(**reward):
    config = Config()
    vars(config.reward).update(reward)
    return config


@pytest.mark.parametrize(
    ("settings", "episodes", "rewards"),
    [
        ({}, [cut_off(1), episode(0), episode(1)], [0, 0, 1]),
        ({"name": "f1"}, [cut_off(0.9), episode(0.4)], [0, 0.4]),
        ({"name": "rise"}, [cut_off(-1), cut_off(1), episode(-0.5), episode(1)], [-1, -0.5, -0.5, 1]),
        ({"name": "rise"}, [cut_off(1), episode(1)], [-0.5, 1]),
        ({"name": "rise"}, [cut_off(1), episode(-1)], [-1, -1]),
        ({"path": "r.py"}, [cut_off(1), cut_off(-1), episode(-1), episode(1)], [-1, -1, -1, 1]),
        ({"path": "r.py"}, [cut_off(-3), cut_off(-20), episode(-7), episode(-2)], [-7, -20, -7, -2]),
        ({}, [cut_off(1), episode(-9, status="timeout"), episode(None), cut_off(None)], [0, -9, None, None]),
        ({"overlong_buffer": 256}, [cut_off(1, 512), episode(0, 384)], [-1, -0.5]),
        ({"overlong_buffer": 256}, [cut_off(1, 10), episode(0, 384)], [-0.5, -0.5]),
        ({"truncated": "keep"}, [cut_off(1), episode(-1)], [1, -1]),
    ],
)
def test_a_cut_off_response_never_beats_a_finished_one(settings, episodes, rewards):
    shaped = with_length_penalty(Group(episodes, PROBLEM), config_with(**{"truncated": "zero"} | settings))
    assert [episode.score.reward for episode in shaped.episodes] == rewards


@pytest.mark.parametrize(
    ("episodes", "is_informative", "trained_rewards"),
    [
        ([episode(0, 100), episode(0, 320)], False, [0, -0.25]),
        ([episode(1, 100), episode(1, 320), episode(None)], False, [1, 0.75]),
        ([episode(0, 100), episode(1, 320)], True, [0, 0.75]),
        ([episode(0.25), episode(0.5)], True, [0.25, 0.5]),
        ([episode(1e308), episode(-1e308)], True, [1e308, -1e308]),
        ([episode(0), cut_off(1)], False, [0, 0]),
    ],
)
def test_a_length_penalty_alone_does_not_pass_dynamic_sampling(episodes, is_informative, trained_rewards, monkeypatch):
    monkeypatch.setattr("ray.put", lambda group: group)  # The real one would start a cluster.
    summary = summarize_for_training(Group(episodes, PROBLEM), config_with(overlong_buffer=256, truncated="zero"))
    assert summary.is_informative == is_informative
    assert [*summary.outline.reward] == [episode.score.reward for episode in summary.stored.scored] == trained_rewards


@pytest.mark.parametrize("std", ["sample", "population", "none"])
@pytest.mark.parametrize("epsilon", [1e-6, 1e-300])
def test_advantages_of_rewards_of_any_size_are_those_of_exact_arithmetic(std, epsilon):
    sizes = [1.7e308, 1e200, 1.0, 1e-200, 1e-310]
    groups = [[size * x for x in pattern] for size in sizes for pattern in ([1, 0, 0.3], [0.9, -0.9], [0.1] * 3, [1])]
    expected = []
    for rewards in groups:
        mean = sum(map(Fraction, rewards)) / len(rewards)
        spread = statistics.stdev if std == "sample" and rewards[1:] else statistics.pstdev
        divisor = 1 if std == "none" else 2 * Fraction(spread([r / 2 for r in rewards])) + Fraction(epsilon)
        expected += [float((Fraction(reward) - mean) / divisor) for reward in rewards]
    numbers = np.repeat(range(len(groups)), [*map(len, groups)])
    advantages = group_advantages(np.concatenate(groups), numbers, std, epsilon)
    np.testing.assert_allclose(advantages, expected, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("std", ["sample", "population", "none"])
def test_ordinary_advantages_are_those_of_the_plain_formula_to_the_bit(std):
    rng, groups = np.random.default_rng(0), np.repeat(range(500), 8)
    for rewards in (rng.choice([1, -0.5, -1, 0], 4000), rng.normal(size=4000) * 10.0 ** rng.integers(-9, 9, 4000)):
        shifted = rewards - rewards[::8][groups]
        expected = shifted - (np.bincount(groups, shifted) / 8)[groups]
        if std != "none":
            expected /= np.sqrt(np.bincount(groups, expected**2) / (7 if std == "sample" else 8))[groups] + 1e-6
        assert np.array_equal(group_advantages(rewards, groups, std, 1e-6), expected)


def test_advantages_that_float32_cannot_hold_are_refused():
    index = SimpleNamespace(episode=np.arange(2), group=np.zeros(2, int), reward=np.array([1e200, 0]))
    config = AlgorithmConfig(std="none")
    with pytest.raises(UserError, match=r"1e\+200.*Scale the rewards down"):
        row_advantages(index, make_estimator(config), config)


@pytest.mark.parametrize("method", ["grpo", pytest.param("ppo", marks=pytest.mark.full)])
def test_huge_rewards_train_the_policy_as_large_ones_do(method, tiny, tmp_path):
    lines = []
    for size in (1e7, 1e200):
        (folder := tmp_path / str(size)).mkdir()
        rows = [row | {"reward": row["reward"] * size} for row in ragged_rows(0)]
        replay(replay_config(folder, tiny(), {"algorithm.name": method, "train.minibatch_rows": 99}, [rows]))
        lines += read_jsonl(folder / "run/metrics.jsonl")
    large, huge = lines
    assert huge["train/grad_norm"] == pytest.approx(large["train/grad_norm"], rel=1e-5) and large["train/grad_norm"] > 0
    assert huge["reward/std"] == pytest.approx(large["reward/std"] * 1e193)


@pytest.mark.parametrize(("size", "shown"), [(5e307, "1.250e+308"), (1e200, "2.500e+200"), (1e-200, "2.500e-200")])
def test_metrics_of_extreme_rewards(size, shown):
    metrics = training_metrics([Outcome.of(Score(size * factor), []) for factor in (2, 3)])
    assert math.isclose(metrics["reward/mean"], 2.5 * size) and math.isclose(metrics["reward/std"], 0.5 * size)
    Terminal(screen := io.StringIO()).show(StepDone(1, 1, metrics))
    assert f"reward {shown} " in screen.getvalue()


def test_a_built_in_rewards_flag_is_a_share_of_all_scored_episodes():
    scores = [Score(0.0, extras={"no_answer": 1, "own": 3}), Score(1.0), Score(None)]
    metrics = training_metrics([Outcome.of(score, []) for score in scores])
    assert (metrics["reward/extra/no_answer"], metrics["reward/extra/own"]) == (0.5, 3)


def test_a_replayed_row_may_fill_the_context_but_not_pass_it(tiny, tmp_path):
    model = open_model(tiny(), "model.path").architecture
    lengths = [model.context - 2, model.context - 1]
    steps = [[{"group": 0, "prompt_ids": [1, 2], "output_ids": [3] * length, "reward": 1}] for length in lengths]
    saved = Replay(replay_config(tmp_path, tiny(), steps=steps), model, DataCursor())
    assert len(saved.next(1).index) == 1
    with pytest.raises(UserError, match=r"step-000002.jsonl, line 1: the row has 513 tokens.*context has 512"):
        saved.next(2)


def test_sources_with_slashes_keep_metrics_of_their_own():
    rewards = {"gsm8k/test": 1.0, "math/test": 0.0, "math": 0.5, "math/accuracy": 0.25}
    metrics = evaluation_metrics([Outcome.of(Score(r, r == 1), [], source=name) for name, r in rewards.items()])
    assert {name: metrics[f"eval/source/{name}/reward"] for name in rewards} == rewards
    chart = draw(SECTIONS["Learning"][1], [[{"step": 1, **metrics}]])
    assert all(f"eval/source/{name}/accuracy" in chart for name in rewards) and "/reward" not in chart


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


def test_the_most_common_failure_is_never_empty():
    scores = [Score(1.0), Score(None, error="rare"), Score(None), Score(None)]
    assert "no reward" in most_common_failure([Outcome.of(score, []) for score in scores])
    assert most_common_failure([Outcome.of(Score(1.0), [])]) == ""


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


@pytest.mark.full
def test_dynamic_sampling_replaces_groups_that_differ_only_in_length(tiny, tmp_path):
    constant_for_some = NOISY_REWARD.replace("    return", "    return 0 if int(ground_truth) % 16 else")
    conf = write_live_config(tmp_path, tiny(), constant_for_some)
    stop_ids = f"rollout.stop_token_ids={list(range(0, 200, 4))}"
    megarl("train", conf, "rollout.dynamic_rounds=20", "reward.overlong_buffer=8", stop_ids, "run.steps=2")
    rows = [row for path in tmp_path.glob("run/rollouts/*") for row in read_jsonl(path)]
    assert len({len(row["output_ids"]) for row in rows}) > 2 and all(int(row["answer"]) % 16 == 0 for row in rows)
