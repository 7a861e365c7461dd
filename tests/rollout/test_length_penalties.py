"""Length penalties, and how dynamic sampling treats them."""

import numpy as np
import pytest

from megarl import Episode, Group, Row, Score
from megarl.config.schema import Config
from megarl.core.records import Problem
from megarl.rewards.shaping import with_length_penalty
from megarl.rollout.summaries import summarize_for_training
from tests.support.commands import NOISY_REWARD, megarl, write_live_config
from tests.support.tiny import read_jsonl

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
    assert [*summary.metadata.reward] == [episode.score.reward for episode in summary.stored.scored] == trained_rewards


@pytest.mark.full
def test_dynamic_sampling_replaces_groups_that_differ_only_in_length(tiny, tmp_path):
    constant_for_some = NOISY_REWARD.replace("    return", "    return 0 if int(ground_truth) % 16 else")
    conf = write_live_config(tmp_path, tiny(), constant_for_some)
    stop_ids = f"rollout.stop_token_ids={list(range(0, 200, 4))}"
    megarl("train", conf, "rollout.dynamic_rounds=20", "reward.overlong_buffer=8", stop_ids, "run.steps=2")
    rows = [row for path in tmp_path.glob("run/rollouts/*") for row in read_jsonl(path)]
    assert len({len(row["output_ids"]) for row in rows}) > 2 and all(int(row["answer"]) % 16 == 0 for row in rows)
