"""From the `parallel` settings to a layout."""

import numpy as np
import pytest

from megarl.config.schema import ParallelConfig
from megarl.core.errors import UserError
from megarl.models.families import read_architecture
from megarl.planning.hardware import FP8_RECIPES
from megarl.planning.layout import plan_layout
from megarl.trainer.batching.tree import build_tree
from tests.planning.shapes import DENSE, MODEL, MOE


@pytest.mark.parametrize(
    ("sizes", "stages"), [({"pp": 2}, (4, 3)), ({"pp": 3}, (2, 3, 2)), ({"pp": 2, "vpp": 2}, (2, 2, 2, 1))]
)
def test_spare_layers_avoid_the_last_stage(sizes, stages):
    model = read_architecture(DENSE | {"num_hidden_layers": 7}, "")
    assert plan_layout(ParallelConfig(**sizes), model, None, False).stage_layers == stages


@pytest.mark.parametrize(
    ("sizes", "ranks", "message"),
    [
        ({"tp": 3}, None, "cannot split 8 heads, 2 key-value heads and experts of 256. Valid: 1, 2, 4, 8"),
        ({"ep": 3}, None, "Valid: 1, 2, 4, 8"),
        ({"ep": 4}, 2, "multiple of 4 ranks"),
        ({"tp": 2, "sequence_parallel": False}, None, "need parallel.sequence_parallel"),
        ({"sequence_parallel": True}, None, "parallel.tp, which is 1"),
        ({"vpp": 2}, None, "needs a pipeline"),
        ({"dp": 3}, 2, "Use 2 or auto"),
    ],
)
def test_a_layout_that_cannot_split_the_model_is_refused(sizes, ranks, message):
    with pytest.raises(UserError, match=message):
        plan_layout(ParallelConfig(**sizes), MOE, ranks, False)


@pytest.mark.parametrize(("recipe", "multiple"), list(zip(FP8_RECIPES, (16, 16, 128, 32), strict=True)))
def test_every_shard_of_a_packed_batch_is_aligned_for_fp8(recipe, multiple):
    rng = np.random.default_rng(0)
    for tp, cp in ((1, 1), (2, 1), (1, 3), (4, 2)):
        layout = plan_layout(ParallelConfig(tp=tp, cp=cp), MODEL, tp * cp, True, recipe)
        for count in range(12):
            rows = [rng.integers(3, size=rng.integers(1, 300)) for _ in range(count)]
            size = len(build_tree(rows, True, layout.token_multiple).tokens)
            assert size and size % (tp * cp * multiple) == size % (2 * cp) == 0
