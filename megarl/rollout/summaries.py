"""What a worker tells the coordinator about a group. The group itself goes into Ray's object store."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import ray

from megarl.config.schema import Config
from megarl.core.records import Group
from megarl.rewards.shaping import with_length_penalty
from megarl.rollout.group_metadata import GroupMetadata, describe_group
from megarl.rollout.metrics import Outcome
from megarl.rollout.routes import agree_on_routes


@dataclass(frozen=True)
class GroupSummary:
    """A group's scores, lengths and metadata, with a reference to the group itself."""

    stored: "ray.ObjectRef[Group]"
    outcomes: list[Outcome]  # One for each episode, including those that failed.
    counts: dict[str, int]  # The group's own, which are logged as env/NAME.
    versions: Counter[int]  # The number of tokens that each version of the weights sampled.
    metadata: GroupMetadata | None = None  # None if the group is held out, or has no rows to train on.
    is_informative: bool = False  # Its rewards differ, and not only by length. Dynamic sampling keeps no other group.
    worker: int = 0  # The worker that played the group, and whose node has it in the object store.


def summarize_for_training(group: Group, config: Config, task: str = "") -> GroupSummary:
    """Apply the length penalties, store the group and return its summary.

    The penalties alone never make a group informative, since DAPO filters groups before it applies them.
    """
    shaped = with_length_penalty(agree_on_routes(group) if config.train.routing_replay else group, config)
    is_informative = _rewards_differ(group) and _rewards_differ(shaped)
    outcomes, versions, metadata = _outcomes(shaped, task), _tokens_by_version(shaped), _metadata(shaped, task)
    return GroupSummary(ray.put(shaped), outcomes, shaped.counts, versions, metadata, is_informative)


def summarize_for_evaluation(group: Group, task: str = "") -> GroupSummary:
    """Store a held-out group and return its summary."""
    return GroupSummary(ray.put(group), _outcomes(group, task), group.counts, _tokens_by_version(group))


def _rewards_differ(group: Group) -> bool:
    return len({episode.score.reward for episode in group.scored if episode.rows}) > 1


def _outcomes(group: Group, task: str) -> list[Outcome]:
    source, answer = group.problem.source, str(group.problem.answer) if group.kind else ""
    labels = {"task": task, "source": source, "kind": group.kind, "answer": answer}
    return [Outcome.of(episode.score, episode.rows, counts=episode.counts, **labels) for episode in group.episodes]


def _tokens_by_version(group: Group) -> Counter[int]:
    tokens: Counter[int] = Counter()
    for row in group.rows:
        if row.versions is not None:
            versions, counts = np.unique(row.versions, return_counts=True)
            tokens.update(dict(zip(versions.tolist(), counts.tolist(), strict=True)))
    return tokens


def _metadata(group: Group, task: str) -> GroupMetadata | None:
    if not group.rows:
        return None
    episodes = [number for number, episode in enumerate(group.scored) for _ in episode.rows]
    rewards = [episode.score.reward or 0.0 for episode in group.scored for _ in episode.rows]
    extras = [episode.score.extras for episode in group.scored for _ in episode.rows]
    return describe_group(group.rows, episodes, rewards, task or group.problem.source, extras)
