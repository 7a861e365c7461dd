"""Advantages and training with rewards of any size."""

import statistics
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from megarl import UserError
from megarl.algorithms.advantages.group_relative import group_advantages
from megarl.algorithms.advantages.interface import row_advantages
from megarl.algorithms.methods import make_estimator
from megarl.config.schema import AlgorithmConfig
from tests.support.equality import replay_config
from tests.support.ranks import replay
from tests.support.tiny import ragged_rows, read_jsonl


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
