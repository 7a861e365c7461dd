"""Preparing a sampled group's routes for routing replay."""

from dataclasses import replace

from megarl.core.errors import UserError
from megarl.core.records import Group
from megarl.core.routes import with_common_routes


def agree_on_routes(group: Group) -> Group:
    """Return the group with one route for each token that its trained rows share."""
    for row in group.rows:
        if row.routes is None or len(row.routes) != len(row.input_ids):
            raise UserError(
                "train.routing_replay needs the sampler's routes for every token, and rollout.environment returned a "
                "row without them. Return the rows of `sampler.generate` with their tokens unchanged, or set "
                "train.routing_replay=false."
            )
    rows = iter(with_common_routes(group.rows))
    episodes = [
        episode if episode.score.reward is None else replace(episode, rows=[next(rows) for _ in episode.rows])
        for episode in group.episodes
    ]
    return replace(group, episodes=episodes)
