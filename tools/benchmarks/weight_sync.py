"""Estimates the time of one weight sync of Qwen3-235B-A22B on 512 GPUs, from its real schedule. Nothing is timed."""

import math
from collections.abc import Iterator
from pathlib import Path

from megarl.config.load import load_any_config
from megarl.models.families import read_architecture
from megarl.models.weight_table import EMBEDDING, weight_table
from megarl.planning.job import Job
from megarl.planning.push_buffers import buffer_bytes
from megarl.weight_sync.buckets import Bucket, BucketFormat, spec_bytes
from megarl.weight_sync.schedule import broadcast_order, shared_rounds
from tools.benchmarks.planning import QWEN3_235B
from tools.rehearsal.report import planned_job

MODEL = read_architecture(QWEN3_235B, "")
COLOCATED, SEPARATE = "grpo_qwen3_235b_a22b", "grpo_qwen3_235b_a22b_async"
BYTES_PER_SECOND = 50e9  # One 400 Gb/s link for each GPU.
REQUEST_SECONDS, TENSOR_SECONDS = 1e-2, 1e-4  # Allowances for a server to take a request, and to load a tensor.


def measure_all(_repeats: int) -> Iterator[str]:
    """Yield the estimate for each recipe, in bfloat16 and in FP8."""
    yield (
        f"Estimates at {BYTES_PER_SECOND / 1e9:g} GB/s, "
        f"{REQUEST_SECONDS * 1e3:g} ms a request and {TENSOR_SECONDS * 1e3:g} ms a tensor"
    )
    for recipe in (COLOCATED, SEPARATE):
        for fp8 in (False, True):
            job = recipe_job(recipe, f"fp8.rollout={fp8}")
            requests = _requests(job)
            buckets = [bucket for request in requests for bucket in request]
            size, tensors = sum(bucket.nbytes for bucket in buckets), sum(len(bucket.specs) for bucket in buckets)
            # A sender first gathers one stage's share of these weights, in bfloat16. Nothing is taken to overlap.
            gathered = sum(2 * math.prod(w.shape) for bucket in buckets for w in bucket.weights) / job.layout.pp
            transfer = (size + gathered) / BYTES_PER_SECOND
            total = transfer + len(requests) * REQUEST_SECONDS + tensors * TENSOR_SECONDS
            buffers = buffer_bytes(job.config, MODEL, job.layout, 2, job.placement.is_shared)
            on_lead, on_replica = first_release_collectives(job)
            yield (
                f"{recipe}, {'FP8' if fp8 else 'bfloat16'}: {size / 1e9:.1f} GB to each server GPU in "
                f"{len(requests):,} requests and {tensors:,} tensors, {buffers / 2**30:.1f} GiB of buffers, "
                f"{transfer:.1f} s of transfer, {total:.1f} s in all. "
                f"The first release's collectives: {on_lead:,} on rank 0, and at least {on_replica:,} on every rank"
            )


def recipe_job(recipe: str, *overrides: str) -> Job:
    """Return a recipe's job on nodes of eight H100s."""
    return planned_job(load_any_config(Path(recipe), list(overrides)), MODEL, gpus=8)[0]


def first_release_collectives(job: Job) -> tuple[int, int]:
    """Return the collectives of one push at commit 9a9444d: on rank 0, and on a rank that gathers nothing.

    That code made a `gather` for each sharded parameter, and cut each stage's Hugging Face tensors into buckets in the
    weight table's order. This holds where TP and EP are both above 1.
    """
    layout, form = job.layout, BucketFormat.of(job.config, MODEL, "bfloat16")
    stage_of = {n: s for s in range(layout.pp) for c in layout.chunk_layers(s) for n in range(c.start, c.stop)}
    buckets, filled, gathers = [0] * layout.pp, [math.inf] * layout.pp, 0.0
    for weight in weight_table(MODEL):
        outer_stage = 0 if weight.name == EMBEDDING else layout.pp - 1
        stage = outer_stage if weight.layer is None else stage_of[weight.layer]
        if stage == 0:
            gathers += weight.split != "none" if weight.expert is None else 1 / layout.ep
        for size in map(spec_bytes, form.specs(weight)):
            if filled[stage] + size > form.limit:
                buckets[stage], filled[stage] = buckets[stage] + 1, 0
            filled[stage] += size
    # Pausing and resuming the servers took two collectives each, and there was one more agreement.
    if not job.placement.is_shared:
        return 5 + round(gathers) + buckets[0], 5
    # A bucket took three broadcasts and two all-gathers on all ranks, and one more broadcast ended each stage.
    on_all = 5 + 5 * sum(buckets) + layout.pp
    return on_all + round(gathers), on_all


def _requests(job: Job) -> list[list[Bucket]]:
    """Return the buckets that one GPU of a server gets in each request."""
    layout, form = job.layout, BucketFormat.of(job.config, MODEL, "bfloat16")
    if not job.placement.is_shared:
        return [[bucket] for _, bucket in broadcast_order(MODEL, layout, form)]
    rounds = shared_rounds(MODEL, layout, form, job.placement.server_ep)
    return [[each.bucket(stage, part=0) for stage in range(layout.pp)] for each in rounds]
