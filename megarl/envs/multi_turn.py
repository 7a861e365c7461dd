"""What dialogues and users' own agents share: the limits on a conversation's length and on episodes at once."""

import asyncio
from functools import cached_property

from megarl.core.errors import UserError
from megarl.envs.environment import Environment


class MultiTurn(Environment):
    """An environment that keeps to `agent.max_context_tokens` and `agent.concurrency`."""

    def max_length(self, longest_prompt: int) -> int:
        return self._conversation_limit

    async def check(self) -> None:
        if self._conversation_limit > self.context:
            raise UserError(f"agent.max_context_tokens can be at most {self.context} for this model.")

    @cached_property
    def _episode_slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.config.agent.concurrency)

    @property
    def _conversation_limit(self) -> int:
        """The most tokens that a conversation may reach."""
        return self.config.agent.max_context_tokens or self.context
