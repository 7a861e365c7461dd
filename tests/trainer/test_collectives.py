"""The collectives on Python values, on three real ranks that each have something else to say."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megarl.core.errors import RunError, UserError
from megarl.trainer.collectives import failure_of, union_of
from tests.support.ranks import run_ranks


def fail(error):
    if error:
        raise error


def combined_metrics(rank):
    from megarl.models.megatron_model import initialize_groups
    from megarl.trainer.metric_accumulator import MetricAccumulator

    initialize_groups(SimpleNamespace(tp=1, pp=1, vpp=1, cp=1, ep=1), timedelta(minutes=1))
    metrics = MetricAccumulator()
    metrics.add("train/rows", rank + 1)
    metrics.add_mean("no tokens", torch.ones(1, 2), torch.zeros(1, 2, dtype=torch.bool))
    if rank:
        metrics.add_mean("mean", torch.full((1, rank), 3.0 * rank), torch.ones(1, rank, dtype=torch.bool))
    if rank == 2:
        metrics.add("sum", torch.tensor(0.5))
    return metrics.combine()


def exchange():
    rank = dist.get_rank()
    return SimpleNamespace(
        no_failure=failure_of(fail, None),
        failure=failure_of(fail, [None, UserError("second"), RunError("third")][rank]),
        union=union_of([[], ["b", "a"], ["a", "c"]][rank]),
        metrics=combined_metrics(rank),
    )


@pytest.fixture(scope="module")
def results():
    return run_ranks(3, exchange)


def test_every_rank_gets_the_error_of_the_first_that_failed(results):
    for result in results:
        assert result.no_failure is None
        assert type(result.failure) is UserError and str(result.failure) == "second"
        assert result.failure.is_on_all_ranks


def test_a_union_keeps_the_order_of_first_appearance(results):
    assert [result.union for result in results] == [["b", "a", "c"]] * 3


def test_metrics_that_only_some_ranks_have_reach_all(results):
    for result in results:
        assert [result.metrics.get(name) for name in ("train/rows", "mean", "sum", "no tokens")] == [6, 5, 0.5, None]
