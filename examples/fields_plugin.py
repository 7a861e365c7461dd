"""An environment that attaches a per-token field to its rows, and an objective that reads it."""

from dataclasses import replace

import numpy as np

from megarl import Environment, Episode, LossInputs, Needs, Objective, Sampler, Task, TokenLoss


class MarkDigits(Environment):
    """Sample one response, and mark which of its tokens are digits."""

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        episode = await super().play(task, sampler, seed)
        (row,) = episode.rows
        is_digit = [self.tokenizer.decode([token]).strip().isdigit() for token in row.output_ids.tolist()]
        return replace(episode, rows=[replace(row, fields={"is_digit": np.array(is_digit, np.float32)})])


class WeightDigits(Objective):
    """The plain policy gradient, with twice the weight on digits."""

    needs = Needs(fields=("is_digit",))

    def token_loss(self, inputs: LossInputs) -> TokenLoss:
        is_digit = inputs.fields["is_digit"]  # [rows, tokens]
        return TokenLoss(-(1 + is_digit) * inputs.advantages * inputs.logprobs, metrics={"digits": is_digit})
