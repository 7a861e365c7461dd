"""Times synchronous against asynchronous training of SmolLM2-135M, where each episode waits once for a slow tool."""

import asyncio
import random
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from megarl import Chat, Dialogue, Score
from megarl.core.records import Messages
from tools.benchmarks.figures import format_range, format_speedup
from tools.benchmarks.measure import train


class SlowTool(Dialogue):
    """A dialogue that waits before it replies: log-normally, with a median of 1.5 s and at most 20 s."""

    @cached_property
    def _generators(self) -> dict[str, random.Random]:
        """One random generator for each problem, so that its waits are the same in every run."""
        return {}

    async def respond(self, chat: Chat) -> Messages:
        question = chat.problem.question
        generator = self._generators.setdefault(question, random.Random(question))
        await asyncio.sleep(min(1.5 * generator.lognormvariate(0, 1.2), 20))
        return [{"role": "user", "content": "Are you sure?"}]

    async def grade(self, chat: Chat) -> Score:
        return Score(random.random())  # Random rewards give every row an advantage, so none is dropped.


def measure_all(repeats: int) -> Iterator[str]:
    """Yield the mean step time at each staleness. It includes the first step, in which nothing can overlap."""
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
            # With seeded sampling each batch waits for the slowest tool, which would overstate the speedup.
            settings = [f"rollout.environment={__file__}:SlowTool", "rollout.deterministic=false"]
            with tempfile.TemporaryDirectory() as scratch:
                lines, _ = train(config, Path(scratch), [*settings, f"rollout.max_staleness={staleness}"])
            means.append(sum(line["time/step"] for line in lines) / steps)
    yield from (f"max_staleness={staleness}: {format_range(means)} s a step" for staleness, means in seconds.items())
    yield f"asynchrony: {format_speedup(seconds[0], seconds[2])}"
