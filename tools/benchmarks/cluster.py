"""Runs the coordinator and the planner of micro-batches for 512 ranks and 256 simulated servers, and for a tenth."""

import asyncio
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
import yaml

from megarl import load_config
from megarl.core.records import RolloutIndex
from megarl.launch.preflight import prepare_evaluation
from megarl.models.layout import Layout
from megarl.rollout.dispatch import Dispatcher
from megarl.trainer.batching.packing import plan_microbatches
from tools.benchmarks.measure import ROOT
from tools.benchmarks.ray_replies import reply_seconds
from tools.benchmarks.simulated_cluster import SimulatedCluster
from tools.benchmarks.simulated_server import SimulatedLoop

SAMPLES, PROMPT_TOKENS, ROW_TOKENS = 8, 1024, 32_768
# Lengths are log-normal, with this deviation between prompts and again between a prompt's samples.
MEDIAN_TOKENS, SIGMA = 4000, 0.7
STEPS = 8  # The measured ones. One more comes before them, and one after, in which nothing is left over.


@dataclass(frozen=True)
class Size:
    """A cluster and its rollouts."""

    prompts: int
    servers: int
    dp: int  # Each replica has 32 ranks.
    concurrency: int = 1024


def long_tailed(position: int) -> list[list[int]]:
    """Return the lengths of a prompt's single-turn episodes."""
    rng = np.random.default_rng(position)
    lengths = MEDIAN_TOKENS * np.exp(SIGMA * (rng.normal() + rng.normal(size=SAMPLES)))
    return [[length] for length in lengths.clip(1, ROW_TOKENS - PROMPT_TOKENS).astype(int).tolist()]


def measure_all(repeats: int) -> Iterator[str]:
    """Yield a line for each size, way of dealing and staleness. The simulation is deterministic, and runs once."""
    for size in (Size(125, 26, 2), Size(1250, 256, 16), Size(128, 256, 16), Size(1280, 32, 16, concurrency=256)):
        for dealing, staleness in (("in turn", 0), ("by load", 0), ("by load", 1)):
            make = Dispatcher.for_job if dealing == "by load" else lambda _, workers: Dispatcher(workers, math.inf)
            with tempfile.TemporaryDirectory() as scratch, mock.patch.object(Dispatcher, "for_job", make):
                result, rollout = asyncio.run(_simulate(size, staleness, Path(scratch)), loop_factory=SimulatedLoop)
            yield f"{size.prompts * SAMPLES:,} rows, {size.servers} servers, {dealing}, staleness {staleness}: {result}"
        yield f"Replies to {32 * size.dp} ranks on Ray: {reply_seconds(rollout, 32 * size.dp, size.dp):.2f} s of CPU"


async def _simulate(size: Size, staleness: int, folder: Path) -> tuple[str, RolloutIndex]:
    config = {
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},  # Only its tokenizer is used.
        "data": {"train": str(ROOT / "examples/data/sums_train.jsonl")},
        "rollout": {
            "prompts": size.prompts,
            "samples": SAMPLES,
            "max_staleness": staleness,
            "concurrency": size.concurrency,
        },
        "cluster": {"gpus_per_node": 0},
        "run": {"dir": str(folder / "run"), "steps": STEPS + 2},
    }
    (folder / "conf.yaml").write_text(yaml.safe_dump(config))
    job = prepare_evaluation(load_config(folder / "conf.yaml"), None)
    layout = Layout(tp=4, pp=8, cp=1, ep=1, dp=size.dp, stage_layers=(12,) * 8, sequence_parallel=True)
    cluster = SimulatedCluster(job, size.servers, long_tailed, PROMPT_TOKENS)
    await cluster.step(1, layout.ranks)

    started, calls = time.process_time(), cluster.calls.total()
    turns = [await cluster.step(step, layout.ranks) for step in range(2, STEPS + 2)]
    sampled, calls = time.process_time(), cluster.calls.total() - calls
    for index in (turn.rollout.index for turn in turns):
        plan_microbatches(index, np.arange(len(index)), layout, ROW_TOKENS, share_prefixes=True, pair_cost=1 / 30000)
    planned = time.process_time()
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()  # Before the cluster, which refers to them, is freed.

    seconds = fmean(turn.seconds for turn in turns)
    result = (
        f"a turn takes {seconds:.0f} simulated s, and servers are {fmean(t.busy_seconds for t in turns) / seconds:.1%} "
        f"busy; a step takes {(sampled - started) / STEPS:.2f} s of coordinating and simulating, "
        f"{(planned - sampled) / STEPS:.2f} s of planning and {calls // STEPS:,} calls to workers"
    )
    return result, turns[-1].rollout.index
