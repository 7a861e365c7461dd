"""Times one layer of SmolLM2's attention on a CPU, against the form that gathers each row's keys."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from megarl.models.attention.cpu import cpu_attention, plan_cpu
from megarl.models.attention.tree import QueryRun, plan_blocks, tree_attention
from megarl.trainer.batching.tree import build_tree
from tools.benchmarks.figures import format_range

GROUPS = [(8, 384, 32), (8, 8192, 32), (64, 8192, 32)]  # Samples, and the tokens of the prompt and of a response.


def measure_all(repeats: int) -> Iterator[str]:
    """Yield each form's time and the keys that it copies, for each group."""
    for samples, prompt, response in GROUPS:
        tree = build_tree([np.r_[[0] * prompt, [n + 1] * response] for n in range(samples)], share_prefixes=True)
        runs = [QueryRun(segment.start, segment.length, segment.path) for segment in tree.segments]
        gathered, shared = plan_blocks(runs, torch.device("cpu")), plan_cpu(runs)
        for name, attend, plan, blocks in (
            ("gathered", tree_attention, gathered, gathered),
            ("shared", cpu_attention, shared, shared.blocks),
        ):
            milliseconds = [1000 * _seconds(attend, plan, tree.size) for _ in range(repeats + 1)][1:]
            copied = sum(block.keys.numel() for block in blocks)
            yield f"{samples} samples of {prompt} tokens, {name}: {format_range(milliseconds)} ms, {copied} keys copied"


def _seconds(attend: Callable[..., torch.Tensor], plan: Any, tokens: int) -> float:
    inputs = [torch.randn(tokens, heads, 64, requires_grad=True) for heads in (9, 3, 3)]
    grad, started = torch.randn(tokens, 9, 64), time.perf_counter()
    torch.autograd.grad(attend(*inputs, plan), inputs, grad)
    return time.perf_counter() - started
