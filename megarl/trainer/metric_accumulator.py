"""A step's training metrics, summed on the device and combined across ranks once, at the end of the step."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from megarl.algorithms.objectives.interface import TokenLoss
from megarl.core.records import Metrics
from megarl.trainer.collectives import all_reduce, union_of

_ALWAYS_LOGGED = ("train/loss", "train/rows", "train/tokens", "train/row_tokens", "train/flops")
_NOT_A_MEAN = -1  # The token count of a metric that is a plain sum.


class MetricAccumulator:
    """Collects sums and token means over micro-batches, without waiting for the GPU."""

    def __init__(self) -> None:
        # Each update's gradient norm, by the prefix of its model's metrics.
        self.grad_norms: dict[str, list[float]] = defaultdict(list, train=[])
        self.route_counts: Tensor | None = None  # With routing replay, this rank's `ReplayedRoutes.counts`.
        self._local: Metrics = defaultdict(int)
        self._sums: dict[str, Any] = defaultdict(int, dict.fromkeys(_ALWAYS_LOGGED, 0))
        self._counts: dict[str, Any] = defaultdict(int)

    def add(self, name: str, value: Tensor | float) -> None:
        """Add a scalar to a metric that is summed over all data-parallel ranks."""
        self._sums[name] += value.detach() if isinstance(value, Tensor) else value

    def add_mean(self, name: str, values: Tensor, mask: Tensor) -> None:
        """Add the tokens in `mask` to a metric that is a mean over all data-parallel ranks' tokens.

        `values` and the boolean `mask` are both [rows, longest response].
        """
        self.add(name, values.float().where(mask, 0).sum())
        self._counts[name] += mask.sum()

    def add_local(self, name: str, value: float) -> None:
        """Add to a metric that is not combined across ranks."""
        self._local[name] += value

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Add the block's wall time on this rank to a metric."""
        started = time.monotonic()
        yield
        self.add_local(name, time.monotonic() - started)

    def add_token_metrics(self, prefix: str, result: TokenLoss, mask: Tensor, total_tokens: int) -> None:
        """Add an objective's metrics and counts, as `TokenLoss` describes them."""
        for name, values in (result.metrics | result.counts).items():
            if not isinstance(values, Tensor | tuple | Real):
                raise TypeError(
                    f"the metric {name} must be a number, or a tensor of shape [rows, tokens] or [rows, 1], not a "
                    f"{type(values).__name__}."
                )
        for name, values in result.metrics.items():
            if isinstance(values, tuple):
                self.add_mean(f"{prefix}/{name}", values[0], values[1] & mask)
            elif not isinstance(values, Tensor):
                self.add_mean(f"{prefix}/{name}", torch.full_like(mask, float(values), dtype=torch.float32), mask)
            elif values.dtype == torch.bool:  # A fraction of all tokens, including those of dropped rows.
                self.add(f"{prefix}/{name}", (values & mask).sum() / total_tokens)
            else:
                self.add_mean(f"{prefix}/{name}", values, mask)
        for name, members in result.counts.items():
            self.add(f"{prefix}/{name}", (members & mask).sum() if isinstance(members, Tensor) else float(members))

    def combine(self) -> Metrics:
        """Return the step's metrics. Every rank must call this, and all get the same but for their own timings."""
        metrics = self._local | self._reduce_over_ranks()
        if self.route_counts is not None:  # Every rank routes other tokens, or other layers.
            differing, routes = all_reduce(self.route_counts.tolist())
            metrics |= {"train/route_mismatch": differing / routes} if routes else {}
        for prefix, norms in self.grad_norms.items():
            finite = [norm for norm in norms if math.isfinite(norm)]
            metrics[f"{prefix}/grad_norm"] = sum(finite) / len(finite) if finite else math.nan
            metrics[f"{prefix}/skipped"] = len(norms) - len(finite)
        return dict(metrics) | {
            "parallel/tp": parallel_state.get_tensor_model_parallel_world_size(),
            "parallel/pp": parallel_state.get_pipeline_model_parallel_world_size(),
            "parallel/cp": parallel_state.get_context_parallel_world_size(),
            "parallel/ep": parallel_state.get_expert_model_parallel_world_size(),
            "parallel/dp": parallel_state.get_data_parallel_world_size(),
        }

    def _reduce_over_ranks(self) -> Metrics:
        """Return the sums and the means over all data-parallel ranks. A mean over no tokens is left out."""
        # The tensor- and context-parallel ranks of a replica hold the same values, so only the first contributes.
        is_first = parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_context_parallel_rank() == 0
        sums = self._sums if is_first else {}
        names = union_of(sums)  # An objective may report a metric on some ranks only.
        local_counts = [self._counts.get(name, _NOT_A_MEAN) if name in sums else 0 for name in names]
        numbers = all_reduce(_to_host([*(sums.get(name, 0) for name in names), *local_counts]))
        totals, counts = numbers[: len(names)], numbers[len(names) :]
        return {
            name: total / count if count > 0 else total
            for name, total, count in zip(names, totals, counts, strict=True)
            if count
        }


def _to_host(values: list[Tensor | float]) -> list[float]:
    """Convert scalars to floats with one copy from the device, since each copy waits for the GPU."""
    tensors = [value.double() for value in values if isinstance(value, Tensor)]
    copied = iter(torch.stack(tensors).tolist() if tensors else [])
    return [next(copied) if isinstance(value, Tensor) else float(value) for value in values]
