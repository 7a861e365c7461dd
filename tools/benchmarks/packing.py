"""Times planning a rollout's micro-batches and building their prefix trees, for 64 ranks in one process."""

import time
from collections.abc import Iterator

import numpy as np

from megarl.core.records import Row
from megarl.models.layout import Layout
from megarl.rollout.group_metadata import build_index, describe_group
from megarl.trainer.batching.packing import plan_microbatches
from megarl.trainer.batching.tree import build_tree
from tools.benchmarks.figures import format_range

SAMPLES, PROMPT_TOKENS, ROW_TOKENS, VOCABULARY = 8, 500, 3000, 150_000
LAYOUT = Layout(tp=1, pp=1, cp=1, ep=1, dp=64, stage_layers=(1,), sequence_parallel=False)


def measure_all(repeats: int) -> Iterator[str]:
    """Yield the time for two rollouts, one ten times the size of the other."""
    for count in (9216, 92160):
        rng, groups = np.random.default_rng(0), []
        for _ in range(count // SAMPLES):
            prompt = rng.integers(VOCABULARY, size=PROMPT_TOKENS, dtype=np.int32)
            lengths = ROW_TOKENS - PROMPT_TOKENS + rng.integers(-999, 1000, SAMPLES)
            outputs = (rng.integers(VOCABULARY, size=length, dtype=np.int32) for length in lengths)
            groups.append([Row(prompt, output) for output in outputs])
        yield f"{count:,} rows: {format_range([_time_packing(groups) for _ in range(repeats)], '.2f')} s"


def _time_packing(groups: list[list[Row]]) -> float:
    started, rows = time.perf_counter(), [row for group in groups for row in group]
    index = build_index([describe_group(group, range(SAMPLES), [0.0] * SAMPLES) for group in groups])
    plan = plan_microbatches(index, np.arange(len(rows)), LAYOUT, 24000, share_prefixes=True, pair_cost=1 / 30000)
    for batches in plan:
        for batch in batches:
            build_tree([rows[number].input_ids for number in batch], share_prefixes=True)
    return time.perf_counter() - started
