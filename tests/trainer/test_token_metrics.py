"""The metrics that an objective returns."""

import pytest
import torch

from megarl import TokenLoss
from tests.support.ranks import run_ranks


def refusal_of_a_list(kind):
    from megarl.trainer.metric_accumulator import MetricAccumulator  # Only a rank may import Megatron.

    result = TokenLoss(torch.zeros(2, 3), **{kind: {"drift": [0.5]}})
    with pytest.raises(TypeError) as refusal:
        MetricAccumulator().add_token_metrics("train", result, torch.ones(2, 3, dtype=torch.bool), 6)
    return str(refusal.value)


@pytest.mark.parametrize("kind", ["metrics", "counts"])
def test_a_list_is_refused_by_its_name(kind):
    (message,) = run_ranks(1, refusal_of_a_list, kind)
    assert "the metric drift must be a number, or a tensor" in message and "not a list" in message
