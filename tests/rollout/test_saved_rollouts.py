"""Writing rollouts to files, and replaying them."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from megarl import Episode, Group, Row, Score, UserError, load_config
from megarl.checkpoint.model_folder import open_model
from megarl.core.records import DataCursor, Problem
from megarl.rollout.group_metadata import describe_group
from megarl.rollout.metrics import Outcome
from megarl.rollout.saved.jsonl import to_line
from megarl.rollout.saved.records import RowParser, group_records
from megarl.rollout.saving import save_part, save_rollout
from megarl.rollout.sources.ranks import Ranks
from megarl.rollout.sources.replay import Replay
from megarl.rollout.summaries import GroupSummary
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
    return [*map(to_line, group_records(group, number=0, first_episode=0, weight_version=2))]


@pytest.fixture
def parse(tiny):
    model = open_model(tiny(), "model.path").architecture
    return lambda line: RowParser(model, correct_at=1)(json.loads(line), "line 1").row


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
        ({"output_ids": [1.0]}, "`output_ids` must be ids"),
        ({"output_ids": [2, True]}, "`output_ids` must be ids"),
        ({"output_ids": [10**30]}, "`output_ids` must be ids"),
        ({"logprobs": [0, 0]}, "a number for each"),
        ({"format_version": 5}, "Upgrade megarl"),
        ({"reward": 2}, "episode 0 in group 0 differ in reward"),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_refused_with_its_line(change, message, tiny, tmp_path):
    row = {"group": 0, "episode": 0, "prompt_ids": [1], "output_ids": [2], "reward": 1}
    config = replay_config(tmp_path, tiny(), steps=[[row, row | change]])
    with pytest.raises(UserError, match=message):
        Replay(config, open_model(tiny(), "").architecture, DataCursor()).next(1)


def random_groups(count=12):
    """Return groups of two episodes. The second has two rows, one of them empty, and a failed episode lies between."""
    rng = np.random.default_rng(0)

    def row(prompt, tokens):
        fields = {"routes": rng.integers(9, size=(tokens, 2), dtype=np.int16), "mask": rng.random(tokens) > 0.5}
        ids, logprobs = rng.integers(200, size=tokens, dtype=np.int32), -rng.random(tokens, np.float32)
        return Row(prompt, ids, logprobs, tokens > 5, np.sort(rng.integers(2, size=tokens, dtype=np.int32)), fields)

    groups = []
    for prompt in rng.integers(3, size=(count, 4), dtype=np.int32):
        first = Episode([row(prompt, 7)], Score(rng.random(), np.True_), "half an emoji: \ud83d")
        second = Episode([row(prompt, 3), row(prompt, 0)], Score(1), transcript=[{"role": "user", "content": "é"}])
        groups.append(Group([first, Episode([], Score(None)), second], Problem("?", 4, "source")))
    return groups


def save(path, groups, workers=3):
    """Save groups as the coordinator does, with the workers' parts written in this process."""

    async def run():
        summaries = []
        for number, group in enumerate(groups):
            stored = asyncio.Future()
            stored.set_result(group)
            outcomes = [Outcome.of(episode.score, episode.rows) for episode in group.episodes]
            metadata = describe_group(group.rows, [0, 1, 1], [0, 0, 0])
            summaries.append(GroupSummary(stored, outcomes, {}, None, metadata, worker=number * number % workers))
        await save_rollout(path, summaries, 1, [SimpleNamespace(save_part=SimpleNamespace(remote=save_part))] * workers)

    asyncio.run(run())


@pytest.fixture
def replay_of(tiny, tmp_path):
    """Return a function that opens a replay of tmp_path/saved."""
    conf = write_live_config(tmp_path, tiny())
    config = load_config(conf, [f"rollout.replay={tmp_path}/saved", "run.steps=1"])
    return lambda *more: Replay(config, open_model(tiny(), "").architecture, DataCursor(), *more)


def on_ranks(count, work):
    """Run `work(ranks)` on a thread for each rank, and return their futures."""
    barrier, values = threading.Barrier(count, timeout=60), [None] * count

    def run(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        return work(Ranks(rank, count, gather))

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(run, rank) for rank in range(count)]


def assert_same_rows(rows, expected):
    for row, original in zip(rows, expected, strict=True):
        assert row.truncated == original.truncated and row.fields.keys() == original.fields.keys()
        for name in ("prompt_ids", "output_ids", "logprobs"):
            np.testing.assert_array_equal(getattr(row, name), getattr(original, name), strict=True)
        for name, array in original.fields.items():
            np.testing.assert_array_equal(row.fields[name], array, strict=True)


def test_the_workers_parts_join_into_one_text_file_in_training_order(tmp_path):
    groups = random_groups()
    save(tmp_path / "step-000001.jsonl", groups)
    expected = [to_line(record) for n, group in enumerate(groups) for record in group_records(group, n, 2 * n, 1)]
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("step-000001.jsonl", "".join(expected))]


@pytest.mark.parametrize("count", [1, 5, 50])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_each_rank_reads_its_share_and_all_get_the_same_rollout(suffix, count, replay_of, tmp_path):
    groups = random_groups()
    save(tmp_path / "saved/step-000001.jsonl", groups)
    alone = replay_of().next(1)
    (tmp_path / "saved/step-000001.jsonl").unlink()
    save(tmp_path / f"saved/step-000001.{suffix}", groups)
    with mock.patch.object(RowParser, "__call__", autospec=True, side_effect=RowParser.__call__) as parse:
        rollouts = [future.result() for future in on_ranks(count, lambda ranks: replay_of(ranks).next(1))]
    assert len(parse.call_args_list) == 2 * 36, "all ranks together read each row twice"
    for rollout in rollouts:
        np.testing.assert_equal((asdict(rollout.index), rollout.metrics), (asdict(alone.index), alone.metrics))
    rows = [row for group in groups for row in group.rows]
    assert_same_rows(rollouts[-1].fetch(range(35, -1, -1)), rows[::-1])


def test_a_mistake_in_one_ranks_share_is_raised_on_all_with_its_line(replay_of, tmp_path):
    (tmp_path / "saved").mkdir()
    lines = [json.dumps(ROW | ({"reward": None} if n == 17 else {})) for n in range(20)]
    (tmp_path / "saved/step-000001.jsonl").write_bytes("\r\n\r\n".join(lines).encode())
    for future in on_ranks(4, lambda ranks: replay_of(ranks).next(1)):
        with pytest.raises(UserError, match="line 35: `reward` must be a number"):
            future.result()


def test_parquet_opens_as_one_table_and_replays_after_a_user_has_filtered_it(replay_of, tmp_path):
    groups = random_groups()
    save(tmp_path / "whole.parquet", groups)
    table = pq.read_table(tmp_path / "whole.parquet").to_pandas()
    assert sorted(table["row"]) == list(range(36)) and "half an emoji: \\ud83d" in set(table["response"])
    (tmp_path / "saved").mkdir()
    table[table["group"] >= 10].to_parquet(tmp_path / "saved/step-000001.parquet")
    assert_same_rows(replay_of().next(1).fetch(range(6)), groups[10].rows + groups[11].rows)


def flip_a_byte(part):
    data = bytearray(part.read_bytes())
    column = pq.read_metadata(part).row_group(0).column(pq.read_schema(part).names.index("output_ids"))
    data[(column.dictionary_page_offset or column.data_page_offset) + column.total_compressed_size - 1] ^= 1
    part.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda part: part.unlink(), "was saved as 2 files, and has 1"),
        (lambda part: part.write_bytes(part.read_bytes()[:-9]), "cannot be read as parquet"),
        (flip_a_byte, "cannot be read as parquet"),
        (lambda part: part.parent.with_suffix(".jsonl").touch(), "step-000001.jsonl and step-000001.parquet"),
    ],
)
def test_a_damaged_parquet_rollout_is_refused(damage, message, replay_of, tmp_path):
    save(tmp_path / "saved/step-000001.parquet", random_groups())
    damage(tmp_path / "saved/step-000001.parquet/part-00000-of-00002.parquet")
    with pytest.raises(UserError, match=message):
        replay_of().next(1)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_step_without_rows_is_saved_and_a_replay_copies_what_it_trains_on(suffix, replay_of, tmp_path):
    save(tmp_path / f"saved/step-000001.{suffix}", [])
    assert len(replay_of(Ranks(), tmp_path / "copy").next(1).index) == 0
    assert [path.name for path in (tmp_path / "copy").iterdir()] == [f"step-000001.{suffix}"]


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
