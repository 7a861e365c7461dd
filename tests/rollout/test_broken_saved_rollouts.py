"""A saved rollout that cannot be trained on is refused, with its line."""

import pytest

from megarl.checkpoint.model_folder import open_model
from megarl.core.errors import UserError
from megarl.core.records import DataCursor
from megarl.rollout.sources.replay import Replay
from tests.support.equality import replay_config


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": None}, "line 2: `group` must be a whole number, and is missing"),
        ({"reward": "1"}, "`reward` must be a number"),
        ({"reward": float("nan")}, "`reward` must be finite"),
        ({"prompt_ids": []}, "`prompt_ids` is empty"),
        ({"output_ids": [-1]}, "`output_ids` must be ids below 261"),
        ({"logprobs": [0, 0]}, "a number for each"),
        ({"format_version": 2}, "Upgrade megarl"),
        ({"reward": 2}, "episode 0 in group 0 differ in reward"),
    ],
)
def test_broken_saved_rollouts(change, message, tiny, tmp_path):
    row = {"group": 0, "episode": 0, "prompt_ids": [1], "output_ids": [2], "reward": 1}
    config = replay_config(tmp_path, tiny(), steps=[[row, row | change]])
    with pytest.raises(UserError, match=message):
        Replay(config, open_model(tiny(), "").architecture, DataCursor()).next(1)
