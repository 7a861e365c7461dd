"""An update whose gradient is not finite is skipped, and several in a row end the run."""

from functools import partial

import pytest
import torch

from megarl.core.errors import RunError
from tests.support import oracle
from tests.support.tiny import read_jsonl
from tests.trainer.test_checkpoints import STEPS, run


def poison(updates, stop):
    """Make the loss of these updates, counted from 1, infinite on rank 0 alone."""
    from megarl.trainer.model_runner import ModelRunner

    backward, calls = ModelRunner.backward, iter(range(1, 999))

    def poisoned(self, modules, batches, loss):
        scale = torch.inf if next(calls) in updates and torch.distributed.get_rank() == 0 else 1
        backward(self, modules, batches, lambda *outputs: loss(*outputs) * scale)

    ModelRunner.backward = poisoned


def test_a_non_finite_gradient_is_skipped_as_if_its_rows_were_not_there(tiny, tmp_path):
    settings = {
        "train.minibatch_rows": "null",
        "optim.schedule": "constant",
        "optim.decay_steps": "null",
        "optim.max_skipped": 2,
    }
    config, _ = run(tmp_path, tiny(), settings, 2, partial(poison, {1, 3}))
    lines = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [(line["train/skipped"], line["train/updates"]) for line in lines] == [(1, 0), (0, 1), (1, 1), (0, 2)]
    expected = oracle.train(config, STEPS[1::2]).weights
    torch.testing.assert_close(oracle.read_tensors(tmp_path / "run/hf"), expected, rtol=0, atol=2e-6)


def test_several_non_finite_gradients_in_a_row_stop_the_run(tiny, tmp_path):
    with pytest.raises(RunError, match="policy's gradient was not finite in 3 updates in a row"):
        run(tmp_path, tiny(), ranks=2, inject=partial(poison, {3, 4, 5}))
