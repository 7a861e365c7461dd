"""Partial rollouts, which hide the slowest samples where the trainer and the servers take turns on shared devices.

More prompts are in flight than a step needs, and the step trains on those that finish first. The servers keep the
others' tokens during the trainer's turn, and continue them with the new weights.
"""

import asyncio
from dataclasses import dataclass, replace
from itertools import cycle

from megarl.config.schema import RolloutConfig
from megarl.rollout.dispatch import Dispatcher, Played
from megarl.rollout.mixture import TaskMixture
from megarl.rollout.summaries import GroupSummary
from megarl.rollout.tasks import Assignment


@dataclass(frozen=True, eq=False)
class _InFlight:
    assignment: Assignment
    played: Played
    last_step: int  # The last step that may train on it, by `rollout.max_staleness`.


class PartialRollouts:
    """Chooses each step's prompts from those in flight."""

    def __init__(self, config: RolloutConfig, mixture: TaskMixture, dispatcher: Dispatcher) -> None:
        self._config, self._mixture, self._dispatcher = config, mixture, dispatcher
        self._in_flight: list[_InFlight] = []  # Oldest first.
        self._indices = cycle(range(config.prompts))  # A prompt's step is not known yet when it is drawn.

    async def take(self, count: int, step: int) -> tuple[list[Assignment], list[list[GroupSummary]]]:
        """Return `count` finished prompts for `step` and their groups, oldest first, or fewer if the data ends.

        The engines must hold the weights of `step` - 1. Any prompt that no later step may train on is waited for, and
        so a long response is never dropped. Those fit in the step, since at most `rollout.prompts` are ever left over.
        """
        left_over = self._config.extra_prompt_count if step < self._mixture.steps else 0
        drawn = self._mixture.draw(max(count + left_over - len(self._in_flight), 0), step)
        drawn = [replace(each, prompt=replace(each.prompt, index=next(self._indices))) for each in drawn]
        last_step = step + self._config.max_staleness
        played = self._dispatcher.play(drawn)
        self._in_flight += [_InFlight(*pair, last_step) for pair in zip(drawn, played, strict=True)]

        due = [prompt for prompt in self._in_flight if prompt.last_step <= step]
        await asyncio.gather(*(prompt.played for prompt in due))
        count = min(count, len(self._in_flight))
        finishing = asyncio.as_completed([prompt.played for prompt in self._in_flight])
        for _ in range(count):
            await next(finishing)

        taken = [prompt for prompt in self._in_flight if prompt.played.done()][:count]
        is_taken = set(taken)
        self._in_flight = [prompt for prompt in self._in_flight if prompt not in is_taken]
        return [prompt.assignment for prompt in taken], [prompt.played.result() for prompt in taken]
