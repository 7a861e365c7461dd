"""Advantages and losses against values computed with the papers' own functions.

docs/methods.md lists where megarl departs from them on purpose.
"""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from megarl.algorithms.advantages.gae import generalized_advantages, token_rewards, value_loss, whitening
from megarl.algorithms.advantages.group_relative import group_advantages
from megarl.algorithms.aggregation import Aggregator
from megarl.algorithms.kl import kl_estimate
from megarl.algorithms.methods import make_objective
from megarl.algorithms.objectives.interface import LossInputs
from megarl.algorithms.schedule import learning_rate, with_scheduled_clip
from megarl.config.schema import AlgorithmConfig, OptimConfig
from megarl.envs.rise.environment import quota

CASES = {
    c["id"]: c
    for c in json.loads((Path(__file__).parents[1] / "reference/objective_vectors.json").read_text())["cases"]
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


def config_of(params):
    settings = {
        "clip_low": params.get("clip_low", 0.2),
        "clip_high": params.get("clip_high", 0.2),
        "dual_clip": params["dual_clip"],
        "log_ratio_clamp": params["log_ratio_clamp"],
    }
    if "adaptive" in params:
        settings |= {"objective": "acpo"} | {f"acpo_{name}": value for name, value in params["adaptive"].items()}
    if cispo := params.get("cispo"):
        settings |= {"objective": "cispo", "cispo_low": cispo["is_low"], "cispo_high": cispo["is_high"]}
    if select := params.get("entropy_select"):
        settings |= {"objective": f"entropy_{select['keep']}", "entropy_ratio": select["ratio"]}
    if "ar_alpha" in params:
        settings |= {"objective": "ar_lopti", "ar_alpha": params["ar_alpha"], "ar_tau": params["ar_tau"]}
        settings |= {
            "ar_negative_weight": params["ar_neg_adv_weight"],
            "lopti_threshold": params["lopti_prob_threshold"],
        }
    return AlgorithmConfig(**settings)


def policy_loss(case, splits=None, horizon=1, pass_number=0):
    """Each split is a micro-batch, and also ACPO's scope."""
    given, objective = tensors(case), make_objective(config_of(case["params"]))
    mask = given["mask"]
    kept = objective.kept_lengths(mask.sum(-1).numpy()).sum()
    aggregate = Aggregator(case["params"]["aggregation"], len(mask), int(mask.sum()), horizon, kept)
    advantages = given["advantages"].reshape(len(mask), -1).expand(mask.shape)
    columns = [mask, given["log_prob"], given["old_log_prob"], advantages, given.get("entropy", mask * 0.0)]
    results = []
    for rows in splits or [slice(None)]:
        inputs = LossInputs(*(column[rows] for column in columns), pass_number=pass_number)
        if objective.uses_statistics:
            by_row = objective.row_statistics(inputs.mask, inputs.logprobs, inputs.old_logprobs)
            inputs = replace(inputs, statistics=by_row.sum(0).expand_as(by_row))
        results.append(objective.total_loss(inputs, aggregate))
    loss = sum(result.loss for result in results)
    return loss, torch.autograd.grad(loss, given["log_prob"])[0], results[0].metrics, mask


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
    "name", [n for n, case in CASES.items() if case["kind"] == "policy_loss" and n != "dapo_seq-mean-token-sum-norm"]
)
def test_policy_loss(name):
    expected = CASES[name]["expected"]
    loss, gradient, metrics, mask = policy_loss(CASES[name])
    close(loss, expected["loss"])
    close(gradient, expected["grad_log_prob"])
    for ours, theirs in {"pg_clipfrac": "clipfrac", "pg_clipfrac_lower": "clipfrac_lower", "ppo_kl": "ppo_kl"}.items():
        close(metrics[ours][mask].double().mean(), expected.get(theirs, 0))
    if "clip_width" in expected:
        close(metrics["bin0/width"][0] * mask, expected["clip_width"])
        bins = [value for key, value in metrics.items() if key.endswith("/deviation")]
        filled = [deviation[members & mask][0] for deviation, members in bins if (members & mask).any()]
        close(torch.stack(filled), expected["nonempty_bin_ratio_std"])


@pytest.mark.parametrize("name", named("acpo_scope"))
def test_acpo_shares_statistics_within_each_scope(name):
    loss, gradient, *_ = policy_loss(CASES[name], CASES[name]["params"]["micro_batches"])
    close(loss, CASES[name]["expected"]["loss"])
    close(gradient, CASES[name]["expected"]["grad_log_prob"])


@pytest.mark.parametrize("name", named("ar_lopti"))
def test_ar_lopti(name):
    for number, expected in enumerate(CASES[name]["expected"]["passes"]):
        loss, gradient, *_ = policy_loss(CASES[name], pass_number=number)
        close(loss, expected["loss"])
        close(gradient, expected["grad_log_prob"])


@pytest.mark.parametrize("name", named("gae_"))
def test_gae(name):
    params, expected = CASES[name]["params"], CASES[name]["expected"]
    given = {key: np.array(value, float) for key, value in CASES[name]["inputs"].items()}
    mask = given["mask"].astype(bool)
    rewards, advantages = np.zeros(mask.shape), np.zeros(mask.shape)
    for row, live in enumerate(mask):
        divergence = (given["old_log_prob"] - given["ref_log_prob"])[row, live]
        rewards[row, live] = token_rewards(given["scores"][row], divergence, params["kl_coef"])
        values = given["values"][row, live]
        advantages[row, live] = generalized_advantages(rewards[row, live], values, params["gamma"], params["lam"])
    mean, deviation = whitening(mask.sum(), advantages.sum(), (advantages**2).sum())
    close(rewards, expected["token_rewards"])
    close((advantages + given["values"]) * mask, expected["returns"])
    close((advantages - mean) / deviation * mask, expected["advantages"])


@pytest.mark.parametrize("name", named("value_"))
def test_value_loss(name):
    params, expected = CASES[name]["params"], CASES[name]["expected"]
    mask, values, old, returns = (torch.tensor(x, dtype=torch.float64) for x in CASES[name]["inputs"].values())
    losses, is_clipped = value_loss(values.requires_grad_(), old, returns, params["clip"])
    loss = params["scale"] * Aggregator("token-mean", len(mask), int(mask.sum()), 1)(losses, mask.bool())
    close(loss, expected["loss"])
    close(torch.autograd.grad(loss, values)[0], expected["grad_values"])
    close(is_clipped[mask.bool()].double().mean(), expected["clipfrac"])


@pytest.mark.parametrize("name", named("verification_quota"))
def test_verification_quota(name):
    params = CASES[name]["params"]
    quotas = [quota(params["critique_batch_size"], params["prompts"], n) for n in range(params["prompts"])]
    assert quotas == CASES[name]["expected"]["per_prompt"]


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
    loss = make_objective(config).total_loss(inputs, Aggregator(mode, rows, 0, 4)).loss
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


@pytest.mark.parametrize("name", named("turn_rows"))
def test_turn_rows_under_each_clip_schedule(name):
    params, given, expected = CASES[name]["params"], tensors(CASES[name]), CASES[name]["expected"]
    low, mask = params["clip_range"], given["mask"]
    config = AlgorithmConfig(
        clip_low=low, clip_high=params["clip_range_high"] or low, clip_schedule=params["clip_schedule"]
    )
    objective = make_objective(with_scheduled_clip(config, round(10 * params["progress"]) + 1, 11))
    inputs = LossInputs(mask, given["log_prob"], given["old_log_prob"], given["advantages"], mask * 0.0)
    result = objective.total_loss(
        inputs, Aggregator(params["aggregation"], len(mask), int(mask.sum()), params["horizon"])
    )
    close(result.loss, expected["loss"])
    close(torch.autograd.grad(result.loss, given["log_prob"])[0], expected["grad_log_prob"])
    close(result.metrics["clip_fraction"][0][mask].double().mean(), expected["clip_fraction"])
    close(result.metrics["approx_kl"][mask].mean(), expected["approx_kl"])
