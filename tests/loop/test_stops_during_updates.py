"""A stop request that reaches one rank in the middle of a step's updates."""

from functools import partial

import pytest
import torch

from megarl.core.errors import Preempted
from tests.support.equality import assert_matches_oracle
from tests.trainer.test_checkpoints import RATES, STEPS, run


def stop_during(update, finish_seconds, stop):
    """Ask rank 1 alone to stop as this update starts, counted from 1."""
    from megarl.loop import interruptions
    from megarl.trainer.learner import Learner

    original, calls, interruptions._FINISH_SECONDS = Learner.update, iter(range(1, 999)), finish_seconds

    def updating(*arguments):
        stop.is_set |= next(calls) == update and torch.distributed.get_rank() == 1
        return original(*arguments)

    Learner.update = updating


@pytest.mark.parametrize(
    ("update", "finish_seconds", "rollback", "saved"),
    [
        (4, 0, False, ["step-000001"]),
        (5, 999, False, ["step-000002"]),
        (5, 0, False, []),
        (5, 0, "auto", ["step-000001"]),
    ],
)
def test_a_stop_during_an_update_never_saves_half_a_step(update, finish_seconds, rollback, saved, tiny, tmp_path):
    """A step has three updates. In its first, the step before is still intact."""
    with pytest.raises(Preempted):
        run(tmp_path, tiny(), {"checkpoint.rollback": rollback}, 2, partial(stop_during, update, finish_seconds))
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == saved
    assert_matches_oracle(run(tmp_path, tiny())[0], STEPS, RATES)


def stop_in_first_microbatch(log, stop):
    """Ask rank 1 alone to stop, and write a line for each micro-batch that it builds."""
    from megarl.trainer import step_data

    build = step_data.build_microbatch

    def building(*arguments):
        if torch.distributed.get_rank() == 1:
            stop.is_set = True
            with log.open("a") as file:
                file.write("built\n")
        return build(*arguments)

    step_data.build_microbatch = building


def test_a_stop_ends_a_long_update_within_four_microbatches(tiny, tmp_path):
    """Each of the 17 trained rows is a micro-batch, so the update has nine on each rank."""
    settings = {"train.minibatch_rows": "null", "train.max_tokens": 1, "train.share_prefixes": False}
    with pytest.raises(Preempted):
        run(tmp_path, tiny(), settings, 2, partial(stop_in_first_microbatch, tmp_path / "built"))
    assert (tmp_path / "built").read_text().count("built") == 4
