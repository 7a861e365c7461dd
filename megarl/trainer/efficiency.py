"""Throughput, peak memory and profiler traces of a step."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from statistics import median

import torch
import torch.distributed as dist

from megarl.core.files import step_name
from megarl.core.records import Metrics, RolloutIndex
from megarl.planning.flops import GPUS
from megarl.planning.job import Job
from megarl.trainer.collectives import all_reduce


def efficiency(job: Job, index: RolloutIndex, metrics: Metrics) -> Metrics:
    """Return a step's `speed/` and `memory/` metrics, given its other metrics. Every rank must call this."""
    tflops = metrics["train/flops"] / metrics["time/update"] / job.layout.ranks / 1e12
    result = {
        "speed/rollout_tokens": int(index.output_length.sum()) / metrics["time/step"],
        "speed/update_tokens": metrics["train/row_tokens"] / metrics["time/update"],
        "speed/shared": 1 - metrics["train/tokens"] / metrics["train/row_tokens"] if metrics["train/row_tokens"] else 0,
        "speed/tflops": tflops,
        "memory/peak_gib": all_reduce([_peak_bytes(job.on_gpu)], dist.ReduceOp.MAX)[0] / 2**30,
    }
    if gpu := next((gpu for name, gpu in GPUS.items() if name in job.machines[0].gpu_name), None):
        result["speed/mfu"] = tflops / gpu.tflops
    elif not job.on_gpu:
        result["speed/mfu"] = tflops / cpu_tflops(job.dtype)
    return result


@cache
def cpu_tflops(dtype: str) -> float:
    """Measure this rank's peak TFLOP/s as the median of a few large matmuls, since CPUs have no published peak."""
    rows = 1024 if dtype == "float32" else 16  # Without hardware for it, bfloat16 is a hundred times slower.
    left, right, seconds = *(torch.ones(n, 1024, dtype=getattr(torch, dtype)) for n in (rows, 1024)), []
    for _ in range(9):
        started = time.perf_counter()
        torch.nn.functional.linear(left, right)
        seconds.append(time.perf_counter() - started)
    return 2 * rows * right.numel() / median(seconds) / 1e12


@contextmanager
def profiled(job: Job, step: int) -> Iterator[None]:
    """Write a torch profiler trace of the block, if `step` is run.profile_step."""
    if step != job.config.run.profile_step:
        yield
        return
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    path = job.folder.path / "profiles" / f"{step_name(step)}-rank-{dist.get_rank()}.json.gz"
    path.parent.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(path))


def _peak_bytes(on_gpu: bool) -> int:
    """Return the peak of allocated GPU memory since the last call or, on a CPU, the process's peak resident memory."""
    if not on_gpu:
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak
