"""Writing rollouts to files, and replaying them."""

import json

import numpy as np
import pytest

from megarl import Episode, Group, Row, Score, UserError, load_config
from megarl.checkpoint.model_folder import open_model
from megarl.core.records import DataCursor, Problem
from megarl.rollout.saved import group_lines, parse_line
from megarl.rollout.sources.replay import Replay
from tests.support.commands import megarl, write_live_config
from tests.support.equality import replay_config


def test_a_replayed_row_may_fill_the_context_but_not_pass_it(tiny, tmp_path):
    model = open_model(tiny(), "model.path").architecture
    lengths = [model.context - 2, model.context - 1]
    steps = [[{"group": 0, "prompt_ids": [1, 2], "output_ids": [3] * length, "reward": 1}] for length in lengths]
    saved = Replay(replay_config(tmp_path, tiny(), steps=steps), model, DataCursor())
    assert len(saved.next(1).index) == 1
    with pytest.raises(UserError, match=r"step-000002.jsonl, line 1: the row has 513 tokens.*context has 512"):
        saved.next(2)


ROW = {"group": 0, "prompt_ids": [1, 2], "output_ids": [3, 4], "reward": 1}


def lines_of(*rows):
    group = Group([Episode([row], Score(1.0, True), "text") for row in rows], Problem("?", "4", "source"))
    return list(group_lines(group, number=0, first_episode=0, weight_version=2))


@pytest.fixture
def parse(tiny):
    model = open_model(tiny(), "model.path").architecture
    return lambda line: parse_line(line.encode(), "line 1", model, correct_at=1).row


def test_a_row_without_fields_is_written_in_version_1():
    row = Row(np.array([1, 2]), np.array([3, 4]), np.array([-0.5, -1], np.float32), versions=np.array([1, 2]))
    assert lines_of(row) == [
        '{"format_version": 1, "group": 0, "episode": 0, "reward": 1.0, "correct": true, "status": "ok", "kind": "", '
        '"source": "source", "answer": "4", "response": "text", "truncated": false, "weight_version": 1, '
        '"prompt_ids": [1, 2], "output_ids": [3, 4], "logprobs": [-0.5, -1.0], "weight_versions": [1, 2]}\n'
    ]


@pytest.mark.parametrize("tokens", [0, 3])
def test_fields_keep_their_values_dtypes_and_shapes(tokens, parse):
    fields = {
        "teacher_logprobs": np.array([-0.1, -np.inf, -1e-30], np.float32)[:tokens],
        "routes": np.arange(tokens * 8, dtype=np.int16).reshape(tokens, 4, 2),
        "mask": np.arange(tokens) % 2 == 0,
    }
    (line,) = lines_of(Row(np.array([1]), np.arange(tokens), fields=fields))
    assert json.loads(line)["format_version"] == 2
    read = parse(line).fields
    assert read.keys() == fields.keys()
    for name, array in fields.items():
        np.testing.assert_array_equal(read[name], array, strict=True)


def test_a_field_may_be_a_plain_list_and_version_1_ignores_the_key(parse):
    assert parse(json.dumps(ROW | {"format_version": 2, "fields": {"w": [0.5, 2]}})).fields["w"].tolist() == [0.5, 2]
    assert parse(json.dumps(ROW | {"fields": {"topic": "algebra"}})).fields == {}


@pytest.mark.parametrize(
    "field",
    [
        [1],
        7,
        ["a", "b"],
        [[1], [1, 2]],
        {"values": [1, 2]},
        {"dtype": "int8", "shape": [2], "values": [1, 300]},
        {"dtype": "int8", "shape": [2, 2], "values": [1, 2]},
        {"dtype": "str", "shape": [2], "values": [1, 2]},
    ],
    ids=str,
)
def test_a_malformed_field_is_refused_by_name(field, parse):
    with pytest.raises(UserError, match=r"line 1: `fields.w` must be an array of numbers"):
        parse(json.dumps(ROW | {"format_version": 2, "fields": {"w": field}}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": None}, "line 2: `group` must be a whole number, and is missing"),
        ({"reward": "1"}, "`reward` must be a number"),
        ({"reward": float("nan")}, "`reward` must be finite"),
        ({"prompt_ids": []}, "`prompt_ids` is empty"),
        ({"output_ids": [-1]}, "`output_ids` must be ids below 261"),
        ({"logprobs": [0, 0]}, "a number for each"),
        ({"format_version": 3}, "Upgrade megarl"),
        ({"reward": 2}, "episode 0 in group 0 differ in reward"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_refused_with_its_line(change, message, tiny, tmp_path):
    row = {"group": 0, "episode": 0, "prompt_ids": [1], "output_ids": [2], "reward": 1}
    config = replay_config(tmp_path, tiny(), steps=[[row, row | change]])
    with pytest.raises(UserError, match=message):
        Replay(config, open_model(tiny(), "").architecture, DataCursor()).next(1)


ENVIRONMENT_WITH_FIELDS = """
from dataclasses import replace
import numpy as np
from megarl import Environment

class WithFields(Environment):
    async def play(self, task, sampler, seed):
        episode = await super().play(task, sampler, seed)
        (row,) = episode.rows
        pairs = np.stack([row.output_ids, -row.output_ids], axis=1).astype(np.int16)
        return replace(episode, rows=[replace(row, fields={"pairs": pairs})])
"""


@pytest.mark.full
def test_an_environments_fields_pass_through_the_object_store_into_a_replay(tiny, tmp_path):
    conf = write_live_config(tmp_path, tiny())
    (tmp_path / "env.py").write_text(ENVIRONMENT_WITH_FIELDS)
    megarl("train", conf, f"rollout.environment={tmp_path}/env.py:WithFields", "run.steps=1")
    config = load_config(conf, [f"rollout.replay={tmp_path}/run", "run.steps=1"])
    rows = Replay(config, open_model(tiny(), "model.path").architecture, DataCursor()).next(1).fetch(range(12))
    for row in rows:
        expected = np.stack([row.output_ids, -row.output_ids], axis=1).astype(np.int16)
        np.testing.assert_array_equal(row.fields["pairs"], expected, strict=True)
