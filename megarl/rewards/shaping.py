"""Reward shaping by length: DAPO's overlong penalty, and the reward of a truncated response."""

from dataclasses import replace

from megarl.config.schema import Config
from megarl.core.records import Episode, Group
from megarl.rewards.built_in import wrong_answer_reward


def with_length_penalty(group: Group, config: Config) -> Group:
    """Return the group with `reward.truncated` and DAPO's overlong penalty applied to its rewards."""
    zeroes_truncated = config.reward.truncated == "zero"
    truncated_cap = wrong_answer_reward(config.reward)
    # A truncated response must not beat a finished wrong one. A reward file may give those any value, so the cap is
    # also the lowest reward of the group's finished responses, leaving out those whose grading timed out.
    finished_rewards = [
        episode.score.reward - _overlong_penalty(episode, config)
        for episode in group.episodes
        if episode.score.reward is not None and episode.score.status == "ok" and not _is_truncated(episode)
    ]

    def shaped(episode: Episode) -> Episode:
        if (reward := episode.score.reward) is None:
            return episode
        penalty = _overlong_penalty(episode, config)
        if zeroes_truncated and _is_truncated(episode):
            reward = min([min(reward, truncated_cap) - penalty, *finished_rewards])
        else:
            reward -= penalty
        return replace(episode, score=replace(episode.score, reward=reward))

    return replace(group, episodes=[*map(shaped, group.episodes)])


def _is_truncated(episode: Episode) -> bool:
    return bool(episode.rows) and episode.rows[-1].truncated


def _overlong_penalty(episode: Episode, config: Config) -> float:
    """Return DAPO's penalty, which grows linearly over the last `overlong_buffer` tokens that a response may have."""
    if not (buffer := config.reward.overlong_buffer) or not episode.rows:
        return 0.0
    excess = max(len(row.output_ids) for row in episode.rows) - (config.rollout.max_new_tokens - buffer)
    return config.reward.overlong_penalty * max(excess, 0) / buffer
