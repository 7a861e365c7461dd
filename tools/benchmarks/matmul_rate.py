"""Measures the machine's matmul throughput, which bounds an update and shows other tenants' load."""

import os
import time

import torch

from megarl.platform.device import tune_cpu


def sustained_flops(seconds: float = 5) -> float:
    """Return the FLOP/s of one of the model's matmuls, with megarl's CPU settings.

    It is timed over several seconds, since a shared machine can be 50% faster in a short burst.
    """
    tune_cpu(int(os.environ["OMP_NUM_THREADS"]))
    left, right, count, started = torch.randn(2048, 576), torch.randn(1536, 576), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        torch.nn.functional.linear(left, right)
        count += 1
    return count * 2 * len(left) * right.numel() / elapsed
