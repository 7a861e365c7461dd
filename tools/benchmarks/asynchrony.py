"""The same run with and without staleness, on SmolLM2-135M, where each episode waits once for a slow tool."""

import asyncio
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

from megarl import Chat, Dialogue, Score
from megarl.core.records import Messages
from tools.benchmarks.figures import ratio, spread
from tools.benchmarks.measure import train


class SlowTool(Dialogue):
    """Waits are log-normal, with a median of 1.5 s and at most 20. A problem's are the same in every run."""

    async def respond(self, chat: Chat) -> Messages:
        draws = (
            vars(self).setdefault("draws", {}).setdefault(chat.problem.question, random.Random(chat.problem.question))
        )
        await asyncio.sleep(min(1.5 * draws.lognormvariate(0, 1.2), 20))
        return [{"role": "user", "content": "Are you sure?"}]

    async def grade(self, chat: Chat) -> Score:
        return Score(random.random())  # No row is dropped.


def measure_all(repeats: int) -> Iterator[str]:
    """All steps count, the first too, in which nothing can overlap."""
    seconds, steps = {0: list[float](), 2: list[float]()}, 6
    for seed in range(repeats):
        for staleness, means in seconds.items():
            config = {
                "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
                "data": {"train": "examples/data/sums_train.jsonl"},
                "rollout": {"prompts": 4, "samples": 4, "max_new_tokens": 4, "ignore_eos": True},
                "agent": {"max_turns": 2},
                "reward": {"name": "f1"},
                "run": {"steps": steps, "seed": seed},
            }
            # Seeded batches would wait for the slowest tool, and so flatter the asynchronous run.
            settings = [f"rollout.environment={__file__}:SlowTool", "rollout.deterministic=false"]
            with tempfile.TemporaryDirectory() as scratch:
                lines, _ = train(config, Path(scratch), [*settings, f"rollout.max_staleness={staleness}"])
            means.append(sum(line["time/step"] for line in lines) / steps)
    yield from (f"max_staleness={staleness}: {spread(means)} s a step" for staleness, means in seconds.items())
    yield f"asynchrony: {ratio(seconds[0], seconds[2])}"
