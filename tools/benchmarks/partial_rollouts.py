"""Times partial rollouts against whole ones, with SGLang and the trainer taking turns and long-tailed lengths."""

import random
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

from megarl import Environment, Episode, Sampler, Score, Task
from megarl.launch.machine_checks.trial_files import write_trial
from tools.benchmarks.figures import format_range, format_speedup
from tools.benchmarks.measure import train

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIGMA, LONGEST_OVER_MEDIAN = 1.5, 25.6
_PHASES = ("rollout", "handover", "update", "push")


class LongTail(Environment):
    """Samples to a log-normal length, which is the same for a problem's nth episode in every run."""

    has_turns = False

    @cached_property
    def _generators(self) -> dict[str, random.Random]:
        return {}

    async def play(self, task: Task, sampler: Sampler, seed: int | None) -> Episode:
        generator = self._generators.setdefault(task.problem.question, random.Random(task.problem.question))
        longest = task.sampling.max_new_tokens
        length = min(round(longest / LONGEST_OVER_MEDIAN * generator.lognormvariate(0, SIGMA)) + 1, longest)
        row = await sampler.generate(task.prompt_ids, replace(task.sampling, max_new_tokens=length), seed)
        return Episode([row], Score(random.random()))  # Random rewards give every row an advantage, so none is dropped.

    def max_length(self, longest_prompt: int) -> int:
        return longest_prompt + self.config.rollout.max_new_tokens


def measure_all(repeats: int) -> Iterator[str]:
    """Yield the figures for the tiny model of `megarl doctor` with long responses, and for SmolLM2 with short ones.

    As on a GPU, the tiny model's decode step takes about as long for one row as for many.
    """
    with tempfile.TemporaryDirectory() as scratch:
        tiny = write_trial(Path(scratch)).with_name("model")
        yield from (f"tiny model, {line}" for line in _compare(str(tiny), 960, 20, repeats))
    yield from (f"SmolLM2, {line}" for line in _compare(SMOLLM2, 256, 8, repeats=1))  # Each run takes five minutes.


def _compare(model: str, max_tokens: int, steps: int, repeats: int) -> Iterator[str]:
    """Yield the mean step time at each staleness. Both train on the same prompts, with the same lengths."""
    seconds = {0: list[float](), 1: list[float]()}
    for seed in range(repeats):
        for staleness, means in seconds.items():
            config = {
                "model": {"path": model},
                "data": {"train": "examples/data/sums_train.jsonl"},
                "rollout": {"prompts": 4, "samples": 4, "ignore_eos": True, "max_staleness": staleness},
                "run": {"steps": steps, "seed": seed},
            }
            settings = [
                f"rollout.environment={__file__}:LongTail",
                f"rollout.max_new_tokens={max_tokens}",
                "rollout.engine=sglang",
                "rollout.push=shared_memory",
            ]
            with tempfile.TemporaryDirectory() as scratch:
                lines, _ = train(config, Path(scratch), settings)
            means.append(fmean(line["time/step"] for line in lines))
            phases = ", ".join(f"{fmean(line[f'time/{p}'] for line in lines):.1f} s {p}" for p in _PHASES)
            yield f"seed {seed}, max_staleness={staleness}: {phases}"
    yield from (f"max_staleness={staleness}: {format_range(means)} s a step" for staleness, means in seconds.items())
    yield f"partial rollouts: {format_speedup(seconds[0], seconds[1])}"
