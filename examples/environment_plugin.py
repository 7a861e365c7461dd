"""An environment of your own: rollout.environment=examples/environment_plugin.py:SecondTry"""

import numpy as np

from megarl import Environment, Episode, Sampler, Task


class SecondTry(Environment):
    """A wrong answer gets one more try. Both turns are trained on the last one's reward."""

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        first = await super().play(task, sampler, seed)
        nudge = self.tokenizer.encode("\nNo. Again:", add_special_tokens=False)
        # Extending the ids, not the text, keeps what was sampled and lets the trainer compute it once.
        history = np.concatenate([task.prompt_ids, first.rows[0].output_ids, nudge])
        if first.score.correct or len(history) + task.sampling.max_new_tokens > self.context:
            return first
        row = await sampler.generate(history, task.sampling, seed)
        text = self.decode(row)
        return Episode([*first.rows, row], await self.score(task.problem, text), f"{first.text}\nNo. Again:{text}")
