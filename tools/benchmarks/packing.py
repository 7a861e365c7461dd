"""From a rollout's rows to every rank's packed trees, all in one process."""

import time
from collections.abc import Iterator

import numpy as np

from megarl.core.records import Row
from megarl.models.layout import Layout
from megarl.rollout.group_metadata import build_index, describe_group
from megarl.trainer.batching.packing import plan_microbatches
from megarl.trainer.batching.tree import build_tree
from tools.benchmarks.figures import spread

SAMPLES, PROMPT_TOKENS, ROW_TOKENS = 8, 500, 3000
RANKS = Layout(tp=1, pp=1, cp=1, ep=1, dp=64, stage_layers=(1,), sequence_parallel=False)


def measure_all(repeats: int) -> Iterator[str]:
    for count in (9216, 92160):
        rng, groups = np.random.default_rng(0), []
        for _ in range(count // SAMPLES):
            prompt, lengths = (
                rng.integers(150_000, size=PROMPT_TOKENS, dtype=np.int32),
                rng.integers(-999, 1000, SAMPLES),
            )
            outputs = (rng.integers(150_000, size=ROW_TOKENS - PROMPT_TOKENS + n, dtype=np.int32) for n in lengths)
            groups.append([Row(prompt, output) for output in outputs])
        yield f"{count:,} rows: {spread([_pack(groups) for _ in range(repeats)], '.2f')} s"


def _pack(groups: list[list[Row]]) -> float:
    started, rows = time.perf_counter(), [row for group in groups for row in group]
    index = build_index([describe_group(group, range(SAMPLES), [0.0] * SAMPLES) for group in groups])
    for batches in plan_microbatches(
        index, np.arange(len(rows)), RANKS, 24000, share_prefixes=True, pair_cost=1 / 30000
    ):
        for batch in batches:
            build_tree([rows[number].input_ids for number in batch], share_prefixes=True)
    return time.perf_counter() - started
