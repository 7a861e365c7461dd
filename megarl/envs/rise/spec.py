"""RISE's limits and start-up checks."""

import asyncio
from dataclasses import replace

from megarl.config.schema import Config, RewardConfig
from megarl.envs.spec import SingleTurnSpec

CRITIQUE_REWARD_SETTING = "rise.reward_path"


def critique_reward_config(config: Config) -> RewardConfig | None:
    """Return the run's reward settings with `rise.reward_path` as the file, or None if there is no such file."""
    rise = config.rise
    if not rise.reward_path:
        return None
    whole = replace(config.reward, terms={}, correct_term=None)
    return replace(whole, path=rise.reward_path, function=rise.reward_function, kwargs=rise.reward_kwargs)


class RiseSpec(SingleTurnSpec):
    """A critique is a single-turn episode of its own, whose prompt has the same length limit as any other."""

    class_path = "megarl.envs.rise.environment:Rise"

    def check_setup(self) -> None:
        from megarl.rewards.scorer import check_reward

        if reward := critique_reward_config(self.config):
            asyncio.run(check_reward(reward, CRITIQUE_REWARD_SETTING))
