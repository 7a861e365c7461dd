"""DAPO's overlong penalty."""

from megarl.config.schema import Config
from megarl.core.records import Episode, Group, Row, Score
from megarl.rewards.shaping import with_length_penalty


def test_the_overlong_penalty_grows_linearly_over_the_buffer():
    config = Config()
    config.rollout.max_new_tokens, config.reward.overlong_buffer = 10, 4
    group = Group([Episode([Row([0], [0] * length)], Score(1.0)) for length in (3, 6, 7, 10)], None)
    assert [episode.score.reward for episode in with_length_penalty(group, config).episodes] == [1, 1, 0.75, 0]
