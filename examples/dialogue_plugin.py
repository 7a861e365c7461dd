"""A dialogue plug-in. Use it with rollout.environment=examples/dialogue_plugin.py:HigherOrLower"""

import re
from typing import Any

from megarl import Chat, Dialogue, Score


class HigherOrLower(Dialogue):
    """A guessing game: the problem's answer is a whole number, and each wrong guess gets a hint."""

    async def respond(self, chat: Chat) -> list[dict[str, Any]]:
        error = _error_of_guess(chat)
        if error == 0:
            return []  # No message ends the episode.
        chat.counts["hints"] += 1
        hint = "Guess a number." if error is None else "Lower." if error > 0 else "Higher."
        return [{"role": "user", "content": hint}]

    async def grade(self, chat: Chat) -> Score:
        error = _error_of_guess(chat)
        reward = 0.0 if error is None else 1 / (1 + abs(error))
        return Score(reward, correct=error == 0, extras={"has_guess": float(error is not None)})


def _error_of_guess(chat: Chat) -> int | None:
    """Return the last number in the policy's latest reply minus the answer, or None if it has no number."""
    guesses = re.findall(r"[0-9]{1,9}", chat.reply)
    return int(guesses[-1]) - int(chat.problem.answer) if guesses else None
