"""Advantages and losses against values computed with the papers' own functions."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from megarl.algorithms.advantages import group_advantages
from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.clipped import clipped_loss
from megarl.algorithms.kl import kl_estimate
from megarl.algorithms.objective import LossInputs, total_loss
from megarl.algorithms.schedule import learning_rate
from megarl.config.schema import AlgorithmConfig, OptimConfig

CASES = {
    c["id"]: c for c in json.loads((Path(__file__).parent / "reference/objective_vectors.json").read_text())["cases"]
}
MODES = ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"]


def named(*prefixes):
    return [name for name in CASES if name.startswith(prefixes)]


def close(actual, expected):
    np.testing.assert_allclose(torch.as_tensor(actual).detach(), expected, rtol=1e-6, atol=1e-8)


def tensors(case):
    values = {name: torch.tensor(value, dtype=torch.float64) for name, value in case["inputs"].items()}
    values["log_prob"].requires_grad_()
    return values | {"mask": values["mask"].bool()}


def policy_loss(case, splits=None, horizon=1):
    params, given = case["params"], tensors(case)
    mask = given["mask"]
    config = AlgorithmConfig(
        clip_low=params.get("clip_low", params.get("clip_range")),
        clip_high=params.get("clip_high", params.get("clip_range")),
        dual_clip=params.get("dual_clip"),
        log_ratio_clamp=params.get("log_ratio_clamp"),
    )
    aggregate = Aggregator(params["aggregation"], len(mask), int(mask.sum()), horizon)
    advantages = given["advantages"].reshape(len(mask), -1).expand(mask.shape)
    columns = [mask, given["log_prob"], given["old_log_prob"], advantages, torch.zeros(mask.shape)]
    results = [
        total_loss(clipped_loss, LossInputs(*(column[rows] for column in columns)), config, aggregate)
        for rows in splits or [slice(None)]
    ]
    loss = sum(value for value, _ in results)
    return loss, torch.autograd.grad(loss, given["log_prob"])[0], results[0][1], mask


@pytest.mark.parametrize("name", [name for name in named("grpo_", "episode_advantage") if name != "grpo_degenerate"])
def test_group_advantages(name):
    case = CASES[name]
    rewards, groups = np.array(case["inputs"]["rewards"], float), np.array(case["inputs"]["group_ids"])
    scored, advantages = ~np.isnan(rewards), np.zeros(len(rewards))  # A failed episode gives no row.
    advantages[scored] = group_advantages(rewards[scored], groups[scored], **case["params"])
    close(advantages, case["expected"]["advantages"])


def test_a_group_of_one_gets_zero_where_the_reference_gives_its_reward():
    case = CASES["grpo_degenerate"]
    expected = np.array(case["expected"]["advantages"])
    expected[3] = 0
    close(group_advantages(*map(np.array, case["inputs"].values()), **case["params"]), expected)


@pytest.mark.parametrize("std", ["sample", "population", "none"])
def test_shuffled_groups_of_four_three_and_one(std):
    rng = np.random.default_rng(0)
    groups, rewards = rng.permutation([7, 7, 7, 7, 2, 2, 2, 9]), rng.normal(size=8)
    advantages = group_advantages(rewards, groups, std, 1e-6)
    for group in (7, 2):
        assert advantages[groups == group].sum() == pytest.approx(0, abs=1e-12)
        assert advantages[groups == group].all()
    assert advantages[groups == 9] == 0
    assert not group_advantages(np.where(groups == 2, 0.1, 0.7), groups, std, 1e-6).any()
    assert abs(group_advantages(np.array([1.0, 0, 0, 0]), np.zeros(4, int), std, 1e-6)).max() < 2


@pytest.mark.parametrize(
    "name", [name for name in named("ppo_", "dapo_") if name not in ("dapo_seq-mean-token-sum-norm", "dapo_split")]
)
def test_clipped_loss(name):
    expected = CASES[name]["expected"]
    loss, gradient, metrics, mask = policy_loss(CASES[name])
    close(loss, expected["loss"])
    close(gradient, expected["grad_log_prob"])
    for ours, theirs in {"pg_clipfrac": "clipfrac", "pg_clipfrac_lower": "clipfrac_lower", "ppo_kl": "ppo_kl"}.items():
        close(metrics[ours][mask].double().mean(), expected.get(theirs, 0))


def test_sum_norm_also_divides_by_the_rows_which_the_reference_does_not():
    case = CASES["dapo_seq-mean-token-sum-norm"]
    loss, gradient, _, mask = policy_loss(case, horizon=6)
    close(loss * len(mask), case["expected"]["loss"])
    close(gradient * len(mask), case["expected"]["grad_log_prob"])


@pytest.mark.parametrize(
    ("name", "unsplit"),
    [
        ("dapo_split", "dapo_split"),
        ("token_mean_uneven", "token_mean_whole"),
        ("token_mean_short_last", "token_mean_whole"),
    ],
)
def test_any_split_gives_the_unsplit_loss(name, unsplit):
    loss, gradient, *_ = policy_loss(CASES[name], CASES[name]["params"]["micro_batches"])
    close(loss, CASES[unsplit]["expected"]["loss"])
    close(gradient, CASES[unsplit]["expected"]["grad_log_prob"])


@pytest.mark.parametrize("name", named("kl_"))
def test_kl(name):
    case, given = CASES[name], tensors(CASES[name])
    estimator, mask = case["params"]["estimator"], given["mask"]
    values = kl_estimate(given["log_prob"], given["ref_log_prob"], estimator)
    loss = Aggregator("token-mean", len(mask), int(mask.sum()), 1)(values, mask)
    close(values * mask, case["expected"]["per_token"])
    close(torch.autograd.grad(loss, given["log_prob"])[0], case["expected"]["grad_log_prob"])
    alias = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}.get(estimator, estimator)
    assert torch.equal(values, kl_estimate(given["log_prob"], given["ref_log_prob"], alias))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rows", [0, 2])
def test_nothing_to_train_is_zero_not_nan(mode, rows):
    logprobs, ones = torch.full((rows, 3), -1.0, requires_grad=True), torch.ones(rows, 3)
    inputs = LossInputs(torch.zeros(rows, 3, dtype=torch.bool), logprobs, -ones, ones, ones, -ones)
    config = AlgorithmConfig(kl_coef=0.1, entropy_coef=0.1)
    loss, _ = total_loss(clipped_loss, inputs, config, Aggregator(mode, rows, 0, 4))
    assert loss == 0
    assert not torch.autograd.grad(loss, logprobs)[0].any()


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "decay_steps": 4, "min_lr": 0.2}, [0.5, 1, 1, 0.6, 0.2, 0.2]),
        ({"schedule": "cosine"}, [0.5, 1, 1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]),
    ],
)
def test_schedules(settings, rates):
    config = OptimConfig(lr=1.0, warmup_steps=2, **settings)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(rates)
