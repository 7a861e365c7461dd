"""A step's training metrics, summed on the device and combined across ranks once."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megarl.algorithms.objectives.interface import TokenLoss
from megarl.core.records import Metrics
from megarl.trainer.collectives import gather_all

_ALWAYS = ("train/loss", "train/rows", "train/tokens", "train/row_tokens", "train/flops")


class MetricAccumulator:
    def __init__(self) -> None:
        self.norms: dict[str, list[float]] = defaultdict(list, train=[])
        self._once: Metrics = defaultdict(int)
        self._sums: dict[str, Any] = defaultdict(int, dict.fromkeys(_ALWAYS, 0))
        self._counts: dict[str, Any] = defaultdict(int)

    def add(self, name: str, value: Tensor | float) -> None:
        self._sums[name] += value.detach() if isinstance(value, Tensor) else value

    def add_mean(self, name: str, values: Tensor, mask: Tensor) -> None:
        self.add(name, values.float().where(mask, 0).sum())
        self._counts[name] += mask.sum()

    def add_once(self, name: str, value: float) -> None:
        """For a figure that every rank knows."""
        self._once[name] += value

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.add_once(name, time.monotonic() - started)

    def add_token_metrics(self, prefix: str, result: TokenLoss, mask: Tensor, tokens: int) -> None:
        for name, values in result.metrics.items():
            if isinstance(values, tuple):
                self.add_mean(f"{prefix}/{name}", values[0], values[1] & mask)
            elif values.dtype == torch.bool:  # A share of all tokens, those of dropped rows too.
                self.add(f"{prefix}/{name}", (values & mask).sum() / tokens)
            else:
                self.add_mean(f"{prefix}/{name}", values, mask)
        for name, members in result.counts.items():
            self.add(f"{prefix}/{name}", (members & mask).sum())

    def combine(self) -> Metrics:
        """Every rank calls this, and gets the same but for its own times."""
        # The tensor- and context-parallel ranks of a replica all hold the same figures.
        is_first = parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_context_parallel_rank() == 0
        numbers = _on_host([*self._sums.values(), *(self._counts.get(name, -1) for name in self._sums)])
        mine = {name: (numbers[n], int(numbers[len(self._sums) + n])) for n, name in enumerate(self._sums)}
        ranks = gather_all(mine if is_first else {})
        metrics = dict(self._once)
        for name in dict.fromkeys(name for figures in ranks for name in figures):
            total, count = (sum(figures[name][n] for figures in ranks if name in figures) for n in (0, 1))
            if count:  # A sum has a negative count, and a mean over nothing is left out.
                metrics[name] = total / count if count > 0 else total
        for prefix, norms in self.norms.items():
            finite = [norm for norm in norms if math.isfinite(norm)]
            metrics[f"{prefix}/grad_norm"] = sum(finite) / len(finite) if finite else math.nan
            metrics[f"{prefix}/skipped"] = len(norms) - len(finite)
        return metrics | {
            "parallel/tp": parallel_state.get_tensor_model_parallel_world_size(),
            "parallel/pp": parallel_state.get_pipeline_model_parallel_world_size(),
            "parallel/cp": parallel_state.get_context_parallel_world_size(),
            "parallel/ep": parallel_state.get_expert_model_parallel_world_size(),
            "parallel/dp": parallel_state.get_data_parallel_world_size(),
        }


def _on_host(values: list[Tensor | float]) -> list[float]:
    """The tensors come in one copy, since each copy waits for the GPU."""
    tensors = [value.double() for value in values if isinstance(value, Tensor)]
    copied = iter(torch.stack(tensors).tolist() if tensors else [])
    return [next(copied) if isinstance(value, Tensor) else float(value) for value in values]
