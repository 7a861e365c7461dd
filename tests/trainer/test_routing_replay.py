"""With routing replay the policy trains on the saved experts, exactly as transformers does when it is forced to."""

import numpy as np
import pytest
import torch

from megarl.core.errors import UserError
from megarl.core.records import Episode, Group, Problem, Row, Score
from megarl.core.routes import sharing_keys
from megarl.launch.preflight import prepare_job
from megarl.rollout.routes import agree_on_routes
from megarl.rollout.saved import parquet
from megarl.rollout.saved.records import group_records
from tests.support import oracle
from tests.support.equality import STEPS, assert_matches_oracle, replay_config
from tests.support.ranks import replay
from tests.support.routes import with_random_routes
from tests.trainer.test_equality import SMALL, parallel

REPLAY, RECOMPUTE = {"train.routing_replay": True}, {"train.recompute": "full"}
OTHER_MODELS = {"algorithm.advantage": "gae", "algorithm.kl_coef": 0.3}
full = pytest.mark.full


@pytest.mark.parametrize(
    ("family", "ranks", "sizes", "settings"),
    [
        ("qwen3_moe", 4, {"tp": 2, "cp": 2, "ep": 2}, RECOMPUTE | OTHER_MODELS),
        ("deepseek_v3", 2, {"pp": 2, "vpp": 2}, SMALL | RECOMPUTE),
        *(
            pytest.param(family, 2, sizes, settings, marks=full)
            for family in ("qwen3_moe", "qwen3_5_moe", "glm4_moe", "glm4_moe_lite", "deepseek_v3")
            for sizes, settings in [
                ({}, SMALL | OTHER_MODELS),
                ({"tp": 2}, {}),
                ({"pp": 2}, SMALL | RECOMPUTE),
                ({"cp": 2}, {"train.share_prefixes": False}),
                ({"ep": 2}, SMALL),
            ]
        ),
    ],
)
def test_replay_equals_the_oracle_that_is_forced(family, ranks, sizes, settings, tiny, tmp_path):
    steps = with_random_routes(tiny(family))
    config = replay_config(tmp_path, tiny(family), REPLAY | parallel(sizes) | settings, steps)
    replay(config, ranks)
    lines, _ = assert_matches_oracle(config, steps)
    assert all(line["train/route_mismatch"] > 0.5 for line in lines)
    assert (lines[0]["train/tokens"] < lines[0]["train/row_tokens"]) == config.train.share_prefixes


@pytest.mark.parametrize(
    ("ranks", "settings"), [(4, {"parallel.tp": 2, "parallel.pp": 2} | RECOMPUTE), pytest.param(1, SMALL, marks=full)]
)
def test_the_mismatch_counts_each_rows_tokens_however_they_are_packed(ranks, settings, tiny, tmp_path):
    (rows,), differing = with_random_routes(tiny("glm4_moe"), STEPS[:1]), []
    one_update = {"train.minibatch_rows": "null", "algorithm.entropy_coef": 0.1}  # No row is dropped.
    replay(config := replay_config(tmp_path, tiny("glm4_moe"), REPLAY | one_update | settings, [rows]), ranks)
    model = oracle.load_hf(tiny("glm4_moe"))
    for row in filter(lambda row: row["output_ids"], rows):
        with torch.no_grad(), oracle.forced_routes(model, row["routes"], differing):
            oracle.score(model, row["prompt_ids"], row["output_ids"])
    (line,), _ = assert_matches_oracle(config, [rows])
    assert line["train/route_mismatch"] == pytest.approx(np.mean(differing), rel=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: None, r"line 1 has no `routes`.*train\.routing_replay=false"),
        (lambda routes: routes[1:], r"line 1: `routes` must have the shape \[\d+, 4, 2\]"),
        (lambda routes: [[[0, 0]] * 4, *routes[1:]], "different whole numbers below 4"),
        (lambda routes: [[[0, 4]] * 4, *routes[1:]], "different whole numbers below 4"),
        (lambda routes: [[[0, -1]] * 4, *routes[1:]], "different whole numbers below 4"),
        (lambda routes: [[[0, 1.5]] * 4, *routes[1:]], "different whole numbers below 4"),
    ],
)
def test_wrong_routes_are_refused_before_the_model_loads(change, message, tiny, tmp_path):
    ((first, *rest),) = with_random_routes(tiny("qwen3_moe"), STEPS[:1])
    steps = [[first | {"routes": change(first["routes"])}, *rest]]
    with pytest.raises(UserError, match=message):
        prepare_job(replay_config(tmp_path, tiny("qwen3_moe"), REPLAY, steps))


def test_a_dense_model_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"train\.routing_replay needs a model with experts"):
        prepare_job(replay_config(tmp_path, tiny(), REPLAY))


@pytest.mark.parametrize(
    ("family", "has_routes", "replays"),
    [("qwen3_moe", True, True), ("qwen3_moe", False, False), ("llama", True, False)],
)
def test_auto_replays_whatever_routes_there_are(family, has_routes, replays, tiny, tmp_path):
    steps = with_random_routes(tiny("qwen3_moe")) if has_routes else STEPS
    job = prepare_job(replay_config(tmp_path, tiny(family), {"train.routing_replay": "auto"}, steps))
    assert job.config.train.routing_replay is replays


def row_routed_to(expert, prompt, output):
    return Row(
        np.array(prompt), np.array(output), routes=np.full((len(prompt) + len(output) - 1, 1, 1), expert, np.uint8)
    )


def group_of(*episodes):
    return Group([Episode(rows, Score(reward)) for reward, *rows in episodes], Problem("", "", ""))


def test_a_shared_token_takes_its_route_from_the_first_trained_row_that_has_it():
    group = group_of(
        (None, row_routed_to(9, [1, 2], [3, 4])),
        (1.0, row_routed_to(0, [1, 2], [3, 4]), row_routed_to(1, [1, 2, 3, 4, 5], [6, 7])),
        (0.0, row_routed_to(2, [1, 2], [8, 4, 5])),
        (0.0, row_routed_to(3, [1, 2], [3, 4, 5, 9, 9])),
    )
    rows = agree_on_routes(group).rows
    expected = [[0, 0, 0], [0, 0, 0, 1, 1, 1], [0, 0, 2, 2], [0, 0, 0, 1, 1, 3]]
    assert [row.routes.flatten().tolist() for row in rows] == expected
    assert (sharing_keys(rows[1]) == sharing_keys(rows[3])).tolist() == [True] * 5 + [False]
    assert not (sharing_keys(group.rows[1]) == sharing_keys(group.rows[3])).any()


def test_a_row_that_an_environment_made_without_routes_is_refused():
    with pytest.raises(UserError, match=r"rollout\.environment returned a row without them"):
        agree_on_routes(group_of((1.0, Row(np.array([1]), np.array([2])))))


@full
def test_a_group_with_over_2_gib_of_routes_is_read_back_from_parquet(tmp_path):
    routes = np.broadcast_to(np.arange(8, dtype=np.uint8), (100_000, 40, 8))
    group = group_of((1.0, *[Row(np.ones(1, int), np.ones(1, int), routes=routes)] * 68))
    parquet.write_part(path := tmp_path / "part.parquet", [(0, list(group_records(group, 0, 0, 0)))])
    sizes = [size for _, size in parquet.scan(path, lambda record, _: record["routes"]["values"].size, 0, 1)]
    assert sizes == [routes.size] * 68 and sum(sizes) > 2**31
