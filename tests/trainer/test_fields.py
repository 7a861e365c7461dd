"""Named per-token fields reach a plug-in objective from rows, from a frozen scoring model and from the critic."""

from statistics import mean

import numpy as np
import pytest
import torch

from megarl.core.errors import UserError
from tests.support import oracle
from tests.support.commands import megarl, write_live_config
from tests.support.equality import replay_config
from tests.support.ranks import replay
from tests.support.tiny import ragged_rows, read_jsonl

PLUGINS = """
from dataclasses import replace
import torch
from megarl import Environment, Objective, TokenLoss
from megarl.config.methods import Needs

class Weighted(Objective):
    needs = Needs(fields=("weight", "pair", "keep", "teacher"), old_logprobs=False, all_rows=True)

    def token_loss(self, inputs):
        fields = inputs.fields
        assert fields["pair"].shape == (*inputs.mask.shape, 2) and not fields["pair"].is_floating_point()
        scale = fields["weight"] * fields["pair"][..., 1] * fields["teacher"]
        return TokenLoss(torch.where(fields["keep"], scale * inputs.logprobs, 0))

class ReadsValues(Objective):
    needs = Needs(fields=("values",), critic=True)

    def token_loss(self, inputs):
        return TokenLoss(-inputs.advantages * inputs.logprobs, {"value": inputs.fields["values"]})

class ReadsCopy(Objective):
    needs = Needs(fields=("copy",), all_rows=True)

    def token_loss(self, inputs):
        gap = (inputs.fields["copy"] - inputs.logprobs).abs()
        return TokenLoss(-inputs.advantages * inputs.logprobs, {"copy_gap": gap})

class CopiesLogprobs(Environment):
    async def play(self, task, sampler, seed):
        episode = await super().play(task, sampler, seed)
        return replace(episode, rows=[replace(row, fields={"copy": row.logprobs}) for row in episode.rows])
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    return tmp_path / "plugins.py"


def rows_with_fields():
    """Rows that share prompts and whole responses, each with fields of its own."""
    rng, rows = np.random.default_rng(0), ragged_rows(0)
    for row in rows:
        if length := len(row["output_ids"]):
            row["format_version"] = 2
            row["fields"] = {
                "weight": rng.normal(size=length).tolist(),
                "pair": rng.integers(1, 4, size=(length, 2)).tolist(),
                "keep": (rng.random(length) < 0.8).tolist(),
            }
    return rows


def weighted_loss_and_norm(policy, teacher, rows):
    """Return what `Weighted` should give for one mini-batch, from plain transformers and one row at a time."""
    policy.zero_grad()
    loss = 0
    for row in (row for row in rows if row["output_ids"]):
        logprobs, _ = oracle.score(policy, row["prompt_ids"], row["output_ids"])
        taught, _ = oracle.score(teacher, row["prompt_ids"], row["output_ids"])
        weight, pair, keep = (torch.tensor(row["fields"][name]) for name in ("weight", "pair", "keep"))
        loss += (weight * pair[:, 1] * taught.detach() * logprobs)[keep].sum()
    loss /= sum(len(row["output_ids"]) for row in rows)
    loss.backward()
    return loss.item(), torch.nn.utils.get_total_norm([weight.grad for weight in policy.parameters()]).item()


@pytest.mark.parametrize(
    "layout",
    [{"train.max_tokens": 60}, {"parallel.cp": 2}, pytest.param({"parallel.pp": 2}, marks=pytest.mark.full)],
    ids=["dp2", "cp2", "pp2"],
)
def test_saved_fields_and_a_teachers_logprobs_are_aligned_by_token(layout, plugins, tiny, tmp_path):
    """The teacher differs in depth, head size and rotary base. The second mini-batch's one row leaves a rank idle."""
    teacher, rows = tiny("qwen3", num_hidden_layers=2, rope_theta=50.0), rows_with_fields()
    settings = {"algorithm.objective": f"{plugins}:Weighted", "algorithm.aggregation": "token-mean", "optim.lr": 0}
    settings |= {"teacher.path": teacher, "teacher.offload": True}
    config = replay_config(tmp_path, tiny(), settings | layout | {"train.minibatch_rows": len(rows) - 1}, [rows])
    replay(config, 2)

    (line,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    models = oracle.load_hf(tiny()), oracle.load_hf(teacher)
    losses, norms = zip(*(weighted_loss_and_norm(*models, part) for part in (rows[:-1], rows[-1:])), strict=True)
    assert line["train/loss"] == pytest.approx(mean(losses), rel=1e-5, abs=2e-6)
    assert line["train/grad_norm"] == pytest.approx(mean(norms), rel=2e-5)
    assert line["train/tokens"] < line["train/row_tokens"], "the case must share prefixes"
    assert line["train/rows"] == len(rows) - 1, "with all_rows, only the empty response is dropped"


def test_the_critics_values_are_a_field(plugins, tiny, tmp_path):
    settings = {"algorithm.objective": f"{plugins}:ReadsValues", "algorithm.advantage": "gae", "critic.lr": 0}
    replay(replay_config(tmp_path, tiny(), settings, [ragged_rows(0)]), 2)
    (line,) = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert line["train/value"] == pytest.approx(line["critic/value"], rel=1e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({}, "needs the field 'copy', but row 1 of the rollout has no fields"), ({"copy": [[0.5]]}, "the same shape")],
)
def test_a_missing_or_misshapen_field_is_an_error_on_every_rank(fields, message, plugins, tiny, tmp_path):
    rows = [
        {"format_version": 2, "group": 0, "prompt_ids": [n], "output_ids": [n], "reward": n, "fields": row_fields}
        for n, row_fields in enumerate([{"copy": [0.5]}, fields])
    ]
    with pytest.raises(UserError, match=message):
        replay(replay_config(tmp_path, tiny(), {"algorithm.objective": f"{plugins}:ReadsCopy"}, [rows]), 2)


@pytest.mark.full
def test_an_environments_field_reaches_the_objective(plugins, tiny, tmp_path):
    """The field is a copy of the sampler's log-probs, so it matches the trainer's only at the right token."""
    settings = [f"rollout.environment={plugins}:CopiesLogprobs", f"algorithm.objective={plugins}:ReadsCopy"]
    megarl("train", write_live_config(tmp_path, tiny()), *settings, "parallel.dp=2", "run.steps=2")
    assert [line["train/copy_gap"] < 1e-4 for line in read_jsonl(tmp_path / "run/metrics.jsonl")] == [True, True]
